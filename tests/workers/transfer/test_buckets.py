import random
from itertools import pairwise

import pytest
import torch

from stepwell.errors import DataLost
from stepwell.workers.transfer.buckets import Manifest, arena_bytes, padded_bytes

BUCKET = 1024


@pytest.mark.parametrize("seed", range(20))
def test_buckets_hold_every_weight_once_in_two_buckets_or_the_largest_weight(seed):
    rng = random.Random(seed)
    longest = rng.choice([5, 40, 90])
    shapes = {f"w{i}": tuple(rng.randint(1, longest) for _ in range(rng.randint(0, 2))) for i in range(30)}
    buckets = Manifest(version="", dtype="bfloat16", shapes=shapes, bucket_bytes=BUCKET).buckets()
    largest = max(padded_bytes(shape, torch.bfloat16) for shape in shapes.values())
    memory = torch.zeros(arena_bytes(buckets), dtype=torch.uint8)
    assert len(memory) <= max(2 * BUCKET, largest)
    assert [item for bucket in buckets for item in bucket.shapes.items()] == list(shapes.items())
    for bucket in buckets:
        memory.zero_()
        for value, (_, view) in enumerate(bucket.views(memory), 1):
            view.fill_(value)
        assert all((view == value).all() for value, (_, view) in enumerate(bucket.views(memory), 1))
        assert not memory[: bucket.start].any() and not memory[bucket.stop :].any()
    for first, second in pairwise(buckets):
        is_large = max(each.stop - each.start for each in (first, second)) > max(BUCKET, largest // 2) - 64
        assert is_large or not first.overlaps(second), "one must be free to be filled while the other travels"


def test_another_version_than_expected_is_refused():
    text = Manifest(version="3", dtype="float32", shapes={"w": (2,)}, bucket_bytes=BUCKET).model_dump_json().encode()
    assert Manifest.read(text, "3").shapes == {"w": (2,)}
    with pytest.raises(DataLost, match="sent 3, not 4"):
        Manifest.read(text, "4")
