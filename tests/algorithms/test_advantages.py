import random
import statistics

import pytest

from stepwell.algorithms.advantages import grpo_advantages
from stepwell.algorithms.summaries import summarise_rollouts, summarise_signal, summarise_validation
from stepwell.configs.grpo import AdvantageEstimatorConfig

# Leave-one-out, normalise, rewards, groups, and the advantages that NeMo RL or verl compute.
# The last case is exact arithmetic: in float32, its first advantage comes out as -3200.
# fmt: off
REFERENCE = [
    (True, True, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
     [0, 0, 0, 1, 1, 1],
     [-2.1213174, 0.0, 2.1213174, -2.1213174, 0.0, 2.1213174]),
    (True, True, [1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0],
     [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2],
     [1.0, -0.57734931, -0.57734931, -0.57734931, 1.1546985, 1.1546985, -1.1546986, -1.1546986, 0.0, 0.0, 0.0, 0.0]),
    (False, True, [1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0],
     [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2],
     [1.499997, -0.49999899, -0.49999899, -0.49999899, 0.8660239, 0.8660239,
      -0.8660239, -0.8660239, 0.0, 0.0, 0.0, 0.0]),
    (False, False, [1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0],
     [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2],
     [0.75, -0.25, -0.25, -0.25, 0.5, 0.5, -0.5, -0.5, 0.0, 0.0, 0.0, 0.0]),
    (True, False, [0.5, 2.0, -1.0, 0.0, 1.5, 4.0], [0, 1, 0, 1, 0, 1], [0.25, 0.0, -2.0, -3.0, 1.75, 3.0]),
    (True, True, [2.5, 1.0, 0.0], [0, 1, 1], [0.0, 1.0, -1.0]),
    (True, True, [0.0, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6],
     [0, 0, 0, 0, 0, 0, 0, 0],
     [-0.6, 0.37796281, 0.37796281, 0.37796281, 0.37796281, 0.37796281, 0.37796281, 0.37796281]),
]
# fmt: on
ESTIMATORS = [
    AdvantageEstimatorConfig(use_leave_one_out_baseline=leave_one_out, normalize_rewards=normalize)
    for leave_one_out in (False, True)
    for normalize in (False, True)
]


@pytest.mark.parametrize(("leave_one_out", "normalize", "rewards", "groups", "expected"), REFERENCE)
def test_advantages_match_the_reference(leave_one_out, normalize, rewards, groups, expected):
    estimator = AdvantageEstimatorConfig(use_leave_one_out_baseline=leave_one_out, normalize_rewards=normalize)
    assert grpo_advantages(rewards, groups, estimator) == pytest.approx(expected, abs=1e-5, rel=1e-5)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_give_exactly_zero(estimator):
    rng = random.Random(0)
    for _ in range(200):
        size = rng.randint(1, 17)
        assert grpo_advantages([rng.uniform(-9, 9)] * size, [0] * size, estimator) == [0.0] * size


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_an_unscorable_sample_is_left_out_rather_than_counted_as_zero(estimator):
    first, second = grpo_advantages([1.0, 0.5], [0, 0], estimator)
    assert grpo_advantages([1.0, None, 0.5, None], [0, 0, 0, 1], estimator) == [first, None, second, None]


def test_normalised_advantages_have_mean_0_and_spread_1():
    rewards = [random.Random(i).gauss(1e6, 1) for i in range(16)]
    advantages = grpo_advantages(rewards, [0] * 16, AdvantageEstimatorConfig())
    assert (statistics.mean(advantages), statistics.stdev(advantages)) == pytest.approx((0, 1), abs=1e-5)


def test_summaries_leave_unscorable_samples_out():
    tags = {
        "group": [0, 0, 1, 1],
        "reward": [2.0, 0.0, None, 1.0],
        "rewards/f": [1.0, 0.0, None, 0.0],
        "accuracy": [1.0, 0.0, None, 0.0],
        "advantage": [1.0, -1.0, None, 0.0],
        "dataset": [""] * 4,
        "timed_out": [False, False, True, False],
        "finish_reason": ["stop", "length", "stop", "stop"],
    }
    assert summarise_rollouts(tags, [1, 5, 1, 1]) | summarise_signal(tags) == {
        "train/reward": 1.0,
        "train/rewards/f": 1 / 3,
        "train/truncation_rate": 0.25,
        "train/unscorable_rate": 0.25,
        "train/timeout_rate": 0.25,
        "train/prompts": 2,
        "train/zero_signal_groups": 0.5,
        "train/mean_gen_tokens_per_sample": 2.0,
    }
    validation = summarise_validation(tags, [1, 5, 1, 1])
    assert (validation["validation/accuracy"], validation["validation/pass_k"]) == (1 / 3, 0.5)
