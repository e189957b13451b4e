"""Rounding in a sum of rewards changes no advantage, and no decision that follows from one."""

import random
import statistics
from fractions import Fraction

import pytest

from stepwell.algorithms.advantages import gdpo_advantages, grpo_advantages, whiten_by_token
from stepwell.algorithms.shaping import groups_with_spread
from stepwell.algorithms.summaries import summarise_rollouts, summarise_signal
from stepwell.configs.grpo import AdvantageEstimatorConfig

LEAVE_ONE_OUT = AdvantageEstimatorConfig(use_leave_one_out_baseline=True)
ESTIMATORS = [
    AdvantageEstimatorConfig(name=name, use_leave_one_out_baseline=leave_one_out, normalize_rewards=normalize)
    for name in ("grpo", "gdpo")
    for leave_one_out in (False, True)
    for normalize in (False, True)
] + [AdvantageEstimatorConfig(name="reinforce_plus_plus", minus_baseline=baseline) for baseline in (False, True)]


def estimate(estimator, scores, groups, lengths):
    if estimator.name == "gdpo":
        return gdpo_advantages(scores, [{"a": 1, "b": 1}] * len(groups), groups, estimator)
    if estimator.name == "grpo":
        return grpo_advantages(scores["a"], groups, estimator)
    centred = grpo_advantages(scores["a"], groups, AdvantageEstimatorConfig(normalize_rewards=False))
    return whiten_by_token(centred if estimator.minus_baseline else scores["a"], lengths)


def summed(rng, total, unit):
    """In floats, from terms whose exact sum is `total`."""
    first, second = (unit * rng.randint(-9, 9) for _ in range(2))
    return float(first) + float(second) + float(total - first - second)


def batches():
    """Each with its scores exact, and as sums. Few distinct values make many ties."""
    rng = random.Random(0)
    for _ in range(400):
        size, unit = rng.choice([1, 2, 3, 4, 8, 16]), Fraction(1, rng.choice([3, 10, 10, 100, 10_000]))
        groups = [group for group in range(rng.randint(1, 3)) for _ in range(size)]
        usual, shift = rng.randint(-3, 6), rng.choice([0, 0, 1, 1000])
        first = [shift + unit * (usual if rng.random() < 0.8 else rng.randint(-3, 6)) for _ in groups]
        second = [1 - each for each in first] if rng.random() < 0.3 else [unit * (rng.random() < 0.1) for _ in groups]
        lost = {i for i in range(len(groups)) if rng.random() < 0.05}
        exact, rounded = (
            {
                name: [None if i in lost else convert(total) for i, total in enumerate(totals)]
                for name, totals in (("a", first), ("b", second))
            }
            for convert in (float, lambda total, unit=unit: summed(rng, total, unit))
        )
        yield exact, rounded, groups, [rng.randint(1, 2) for _ in groups]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda each: "-".join(map(str, each.model_dump().values())))
def test_rounding_changes_no_advantage_and_no_count_of_groups_without_signal(estimator):
    differing = 0
    for exact, rounded, groups, lengths in batches():
        expected, found = (estimate(estimator, scores, groups, lengths) for scores in (exact, rounded))
        assert found == pytest.approx(expected, abs=1e-6)
        assert summarise_signal({"group": groups, "advantage": found}) == summarise_signal(
            {"group": groups, "advantage": expected}
        )
        differing += exact != rounded
    assert differing > 300


def test_rounding_changes_no_choice_of_dynamic_sampling():
    for exact, rounded, groups, _ in batches():
        unequal = [
            g for g in set(groups) if len({r for r, h in zip(exact["a"], groups, strict=True) if h == g} - {None}) > 1
        ]
        assert [groups[members[0]] for members in groups_with_spread(rounded["a"], groups)] == unequal


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_advantages_follow_the_formula_in_exact_arithmetic(leave_one_out):
    rng, estimator = random.Random(1), AdvantageEstimatorConfig(use_leave_one_out_baseline=leave_one_out)
    for _ in range(200):
        size = rng.randint(3, 9)
        rewards = [Fraction(rng.choice([0, 599, 600, 600, 600, 600, 9000]), 1000) for _ in range(size)]
        expected = []
        for i, reward in enumerate(rewards):
            peers = rewards[:i] + rewards[i + 1 :] if leave_one_out else rewards
            std = statistics.stdev(peers)
            expected.append(max(-size, min(size, (reward - statistics.mean(peers)) / (std + 1e-6 if std else 1))))
        found = grpo_advantages([summed(rng, each, Fraction(1, 10)) for each in rewards], [0] * size, estimator)
        assert found == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("rewards", "first"),
    [
        ([0, 0.1 + 0.2, *[0.3] * 6], -0.3),
        ([0, 0.599, *[0.6] * 6], -8),
        ([1, 0.1 + 0.2 - 0.3, 0, 0], 1),
        ([10, 0, 0, 0], 4),
        ([0, 0.599, 0.6, None], -3),
    ],
)
def test_peers_that_agree_or_nearly_agree_give_no_huge_advantage(rewards, first):
    assert grpo_advantages(rewards, [0] * len(rewards), LEAVE_ONE_OUT)[0] == pytest.approx(first)


def test_small_differences_that_are_no_rounding_are_a_signal():
    assert groups_with_spread([1, 1 + 2e-9, 0, 1e-12, 1, 1 + 5e-10], [0, 0, 1, 1, 2, 2]) == [[0, 1], [2, 3]]


def test_gdpo_leaves_an_equal_group_at_zero_under_leave_one_out():
    found = gdpo_advantages({"a": [1, 0, 0, 0, 1, 1]}, [{"a": 1}] * 6, [0, 0, 0, 0, 1, 1], LEAVE_ONE_OUT)
    assert found[0] > 0 and found[4:] == [0, 0]


def test_gdpo_takes_a_skipped_score_as_absent_and_not_as_zero():
    estimator, groups = AdvantageEstimatorConfig(name="gdpo"), [0, 0, 0, 1, 1, 1]
    scores = {"a": [5, 3, None, None, None, 9], "b": [None, None, 7, 2, 1, None]}
    found = gdpo_advantages(scores, [{"a": 1, "b": 2}] * 6, groups, estimator, [True] * 5 + [False])
    std = statistics.stdev([1, -1, 0, 2, -2])
    assert found == pytest.approx([1 / std, -1 / std, 0, 2 / std, -2 / std, None], abs=1e-5)


def test_a_function_s_mean_is_over_the_replies_that_it_did_not_skip():
    tags = {"reward": [1.0, 0.5], "rewards/a": [1.0, None], "rewards/b": [None, 0.5], "rewards/c": [None, None]}
    tags |= {"group": [0, 1], "dataset": [""] * 2, "timed_out": [False] * 2, "finish_reason": ["stop"] * 2}
    found = summarise_rollouts(tags, [1, 1])
    assert [found.get(f"train/{name}") for name in ("rewards/a", "rewards/b", "rewards/c")] == [1, 0.5, None]
    assert (found["train/reward"], found["train/unscorable_rate"]) == (0.75, 0)
