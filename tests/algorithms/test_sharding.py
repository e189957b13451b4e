import random

import pytest

from stepwell.algorithms.sharding import even_ranges, plan_shards


def load(shard, groups, prompts, replies):
    return sum({groups[i]: prompts[i] for i in shard}.values()) + sum(replies[i] for i in shard)


@pytest.mark.parametrize("seed", range(5))
def test_every_sample_is_in_one_shard_and_no_shard_is_much_heavier_than_it_must_be(seed):
    rng = random.Random(seed)
    for _ in range(60):
        sizes, count = [rng.randint(1, 9) for _ in range(rng.randint(1, 12))], rng.randint(1, 9)
        groups = [group for group, size in enumerate(sizes) for _ in range(size)]
        lengths = [rng.randint(1, 80) for _ in sizes]
        batch = groups, [lengths[group] for group in groups], [rng.randint(1, 200) for _ in groups]
        shards, whole = plan_shards(*batch, count), plan_shards(*batch, count, may_split=False)
        for plan in (shards, whole):
            assert len(plan) == count and sorted(i for shard in plan for i in shard) == list(range(len(groups)))
        assert sum(len({groups[i] for i in shard}) for shard in whole) == len(sizes)
        heaviest, unsplit = (max(load(shard, *batch) for shard in plan) for plan in (shards, whole))
        assert heaviest <= load(range(len(groups)), *batch) / count + 2 * max(lengths) + max(batch[2])
        assert heaviest < unsplit or shards == whole


def test_a_group_is_split_only_where_that_pays():
    assert plan_shards([0] * 4 + [1] * 4, [50] * 8, [10] * 8, 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert plan_shards([0] * 4, [5] * 4, [100] * 4, 2) == [[0, 1], [2, 3]]
    assert plan_shards([0, 0, 0, 1], [500] * 4, [2] * 4, 2) == [[0, 1, 2], [3]]


def test_ranges_are_even_and_never_empty():
    assert even_ranges(7, 3) == [range(3), range(3, 5), range(5, 7)]
    assert even_ranges(2, 5) == [range(1), range(1, 2)]
