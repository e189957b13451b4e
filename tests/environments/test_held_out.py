import io
import random
from collections import Counter

import pytest

from stepwell.environments import held_out


def in_memory(hashes, count):
    sizes, chosen = Counter(hashes), set()
    if len(sizes) == 1:
        return [False] * (len(hashes) - count) + [True] * count
    for value in sorted(sizes):
        if sizes[value] <= count:
            chosen.add(value)
            count -= sizes[value]
    chosen = chosen or {min(sorted(sizes), key=sizes.get)}
    return [value in chosen for value in hashes]


@pytest.mark.parametrize("distinct", [1, 2, 5, 30, 1000])
def test_streaming_holds_out_the_rows_that_a_sort_of_all_hashes_does(monkeypatch, distinct):
    monkeypatch.setattr(held_out, "_CHUNK_ROWS", 16)
    rng = random.Random(distinct)
    hashes = rng.choices([rng.getrandbits(64) for _ in range(distinct)], k=100)
    file = io.BytesIO(b"".join(value.to_bytes(8, "big") for value in hashes))
    for count in (1, 2, 7, 50, 99):
        assert list(held_out.choose_held_out(file, 100, count)) == in_memory(hashes, count)
