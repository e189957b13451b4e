import itertools
import math
import statistics

import pytest
from scipy import stats

from stepwell.algorithms.accuracy import best_of_k, estimate


@pytest.mark.parametrize("k", [1, 2, 5, 6])
def test_best_of_k_is_the_mean_over_all_draws(k):
    scores = [0.5, 0, 1, 0, -2, 0.5]
    assert best_of_k(scores, k) == pytest.approx(statistics.mean(map(max, itertools.combinations(scores, k))))


def test_for_right_and_wrong_it_is_the_unbiased_pass_at_k():
    assert best_of_k([1] * 3 + [0] * 1997, 500) == pytest.approx(1 - math.comb(1997, 500) / math.comb(2000, 500))


@pytest.mark.parametrize("right", [0, 1, 17, 40])
def test_the_interval_is_wilson_s(right):
    expected = stats.binomtest(right, 40).proportion_ci(method="wilson")
    assert estimate([1] * right + [0] * (40 - right)) == pytest.approx((right / 40, *expected))


def test_scores_outside_0_and_1_get_a_normal_interval():
    assert estimate([2, 4, 9]) == pytest.approx((5, *stats.norm.interval(0.95, 5, stats.sem([2, 4, 9]))))
