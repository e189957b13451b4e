import itertools

import numpy as np
import pytest

from stepwell.algorithms.seeds import derive_seed, prompt_rows


def test_siblings_groups_steps_purposes_and_runs_never_share_a_seed():
    positions = list(itertools.product(range(4), ("rollout", "validation"), range(12), range(12), range(12)))
    seeds = sorted(derive_seed(*position) for position in positions)
    assert min(b - a for a, b in itertools.pairwise(seeds)) > 1000, "not even as neighbours"


@pytest.mark.parametrize("rows", [1, 1000, 2**16 + 1, 200_000])
def test_an_epoch_is_in_the_order_of_its_random_keys_sorted_at_once(rows):
    """Stored runs replay this order."""
    keys = np.random.PCG64(derive_seed(7, "epoch", 1)).random_raw(rows)
    assert prompt_rows(7, rows, rows, rows) == np.argsort(keys, kind="stable").tolist()


def test_each_epoch_is_a_new_permutation_however_it_is_sliced():
    whole = prompt_rows(1, 7, 0, 21)
    epochs = [whole[:7], whole[7:14], whole[14:]]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert [row for cursor in range(0, 21, 3) for row in prompt_rows(1, 7, cursor, 3)] == whole
    assert prompt_rows(2, 7, 0, 21) != whole


def test_the_streams_that_stored_runs_depend_on_stay_as_they_are():
    assert derive_seed(42, "rollout", 1, 0, 0) == 6165066272365501087
    assert prompt_rows(42, 10, 0, 10) == [1, 3, 2, 0, 9, 7, 5, 6, 4, 8]
