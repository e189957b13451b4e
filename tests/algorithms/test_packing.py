import random

import pytest

from stepwell.algorithms.packing import Shape, plan_rows, plan_trees
from stepwell.errors import BadInput


def random_shapes(seed):
    rng = random.Random(seed)
    prompts = [rng.randint(1, 30) for _ in range(5)]
    shapes = [Shape(key, length, rng.randint(1, 20)) for key, length in enumerate(prompts) for _ in range(6)]
    rng.shuffle(shapes)
    return shapes


@pytest.mark.parametrize("budget", [49, 64, 200, 10_000])
@pytest.mark.parametrize("seed", range(5))
def test_trees_hold_every_sample_once_within_the_budget(seed, budget):
    shapes = random_shapes(seed)
    rows = plan_trees(shapes, budget)
    assert sorted(i for row in rows for tree in row for i in tree) == list(range(len(shapes)))
    for row in rows:
        assert all(len({shapes[i].prompt_key for i in tree}) == 1 for tree in row)
        prompts = sum(shapes[tree[0]].prompt_length for tree in row)
        assert prompts + sum(shapes[i].reply_length - 1 for tree in row for i in tree) <= budget


@pytest.mark.parametrize("budget", [49, 64, 200, 10_000])
@pytest.mark.parametrize("seed", range(5))
def test_plain_rows_count_their_padding_against_the_budget(seed, budget):
    shapes = random_shapes(seed)
    batches = plan_rows(shapes, budget)
    assert sorted(i for batch in batches for i in batch) == list(range(len(shapes)))
    assert all(len(batch) * max(shapes[i].tokens for i in batch) <= budget for batch in batches)


@pytest.mark.parametrize("budget", [49, 64, 98, 200])
@pytest.mark.parametrize("seed", range(5))
def test_plain_rows_keep_the_pairs_that_fit_together(seed, budget):
    rng = random.Random(seed)
    shapes = [Shape(i // 2, 1 + i // 2, rng.randint(1, 30)) for i in range(40)]
    batches = plan_rows(shapes, budget, whole_groups=True)
    assert sorted(i for batch in batches for i in batch) == list(range(len(shapes)))
    for batch in batches:
        assert len(batch) * max(shapes[i].tokens for i in batch) <= budget
        assert all(i ^ 1 in batch for i in batch if 2 * max(shapes[i].tokens, shapes[i ^ 1].tokens) <= budget)


def test_a_group_repeats_its_prompt_only_when_it_does_not_fit():
    shapes = [Shape("a", 10, 6)] * 4
    assert plan_trees(shapes, 30) == [[[0, 1, 2, 3]]]
    assert plan_trees(shapes, 29) == [[[0, 1, 2]], [[3]]]


def test_small_groups_share_a_row():
    assert plan_trees([Shape("a", 4, 2), Shape("b", 4, 2)], 10) == [[[0], [1]]]


@pytest.mark.parametrize("plan", [plan_trees, plan_rows])
def test_a_sample_beyond_the_budget_names_the_setting(plan):
    assert plan([], 8) == []
    with pytest.raises(BadInput, match="train_mb_tokens"):
        plan([Shape("a", 5, 5)], 8)
