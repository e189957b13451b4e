"""The expected numbers were computed by NeMo RL (7ea279abf) and, for aggregation, by verl (1dda039b9)."""

import random
from collections import Counter

import pytest
import torch

from stepwell.algorithms.advantages import gdpo_advantages, grpo_advantages, whiten_by_token
from stepwell.algorithms.losses import kl_penalty
from stepwell.algorithms.schedules import learning_rate
from stepwell.algorithms.seeds import mixed_rows
from stepwell.algorithms.shaping import groups_with_spread, scale, shape
from stepwell.configs.grpo import AdvantageEstimatorConfig, RewardScalingConfig, RewardShapingConfig
from stepwell.configs.loss import LossConfig
from stepwell.configs.policy import SchedulerConfig
from stepwell.workers.training.objectives.grpo import LossInputs, grpo_loss
from tests.algorithms.test_losses import ADVANTAGES, CURRENT, LENGTHS, OLD, SAMPLER, close, mean


def corrected(kind, high, low=None):
    return {
        "use_importance_sampling_correction": True,
        "truncated_importance_sampling_type": kind,
        "truncated_importance_sampling_ratio": high,
        "truncated_importance_sampling_ratio_min": low,
    }


@pytest.mark.parametrize(
    ("settings", "loss", "gradient"),
    [
        (
            {"ratio_clip_max": 0.28, "ratio_clip_c": 3},
            0.49978064,
            [0, -0.0673923, -0.1227968, -0.1412499, 0, 0, 0.2455935, -0.045485, 0],
        ),
        (
            {"sequence_level_importance_ratios": True, "token_level_loss": False},
            0.43278721,
            [-0.0884864] * 4 + [0.3206482] * 3 + [-0.0876059] * 2,
        ),
        (
            {"use_cispo": True, "ratio_clip_max": 0.28},
            -0.17467614,
            [-0.1422222, -0.0888889, -0.1227968, -0.1412499, 0.2844444, 0.1777778, 0.2455935, -0.045485, -0.0711111],
        ),
        (corrected("tis", 2), 0.71199891, [0, -0.0609791, -0.2455935, 0, 1.1006739, 0, 0.2455935, -0.0464039, 0]),
        (corrected("icepop", 2, 0.5), 0.89219166, [0, -0.0609791, 0, 0, 1.1006739, 0, 0.2455935, -0.0464039, 0]),
        (corrected("seq-mask-tis", 1.3, 0.9), -0.78787197, [0, -0.0609791, -0.3337962, 0, 0, 0, 0, -0.0464039, 0]),
        ({"disable_ppo_ratio": True}, -(ADVANTAGES * CURRENT).mean().item(), (-ADVANTAGES / 9).tolist()),
    ],
)
def test_each_loss_and_its_gradient(settings, loss, gradient):
    config, current = LossConfig(**settings), CURRENT.clone().requires_grad_()
    inputs = LossInputs(
        logprobs=current,
        full_logprobs=current,
        old_logprobs=OLD,
        sampler_logprobs=SAMPLER,
        reference_logprobs=None,
        advantages=ADVANTAGES,
        reply_lengths=LENGTHS,
        config=config,
    )
    (total := mean(grpo_loss(inputs), LENGTHS, config)).backward()
    assert (total.item(), current.grad.tolist()) == (close(loss), close(gradient))


@pytest.mark.parametrize(("tokens", "expected"), [(1, 10.5), (8, 1.3125)])
def test_a_constant_denominator(tokens, expected):
    assert mean(torch.arange(1.0, 7.0), [4, 2], LossConfig(tokens_per_reply=tokens)).item() == close(expected)


def test_the_kl_estimators_without_their_clamp(monkeypatch):
    monkeypatch.setattr("stepwell.algorithms.losses.MAX_KL", float("inf"))
    found = [kl_penalty(torch.tensor([-6.0]), torch.tensor([-1.0]), kind).item() for kind in ("k1", "k2", "k3")]
    assert found == close([-5, 12.5, 142.41316])


def test_reinforce_plus_plus_whitens_over_tokens():
    centred = grpo_advantages([1, 0, 0.5, 0], [0, 0, 1, 1], AdvantageEstimatorConfig(normalize_rewards=False))
    assert whiten_by_token(centred, [3, 1, 2, 3]) == close([1.1180339, -1.5652474, 0.44721353, -0.89442718])
    assert whiten_by_token([0.1, None, 0.1], [3, 1, 7]) == [0, None, 0]


def test_gdpo_normalises_each_reward_and_leaves_a_group_without_signal_at_zero():
    scores, estimator = {"a": [1, 0, 0, 1], "b": [0, 1, 0.5, 1]}, AdvantageEstimatorConfig(name="gdpo")
    found = gdpo_advantages(scores, [{"a": 1, "b": 0.5}] * 4, [0] * 4, estimator)
    assert found == close([0.21894816, -0.48706129, -1.0232875, 1.2914007])
    scores = {"a": [0.1, 0.7, 0.3, 0.6, 0.6, None]}
    assert gdpo_advantages(scores, [{"a": 1}] * 6, [0, 0, 0, 1, 1, 1], estimator)[3:] == [0, 0, None]


def test_scaling_and_shaping():
    scaling = RewardScalingConfig(enabled=True, target_min=-1)
    assert [scale(reward, scaling) for reward in (-0.5, 0, 0.25, 1, 2, None)] == [-1, -1, -0.5, 1, 1, None]
    overlong = RewardShapingConfig(enabled=True, max_response_length=100, overlong_buffer_length=20)
    assert [shape(1, n, False, overlong, 0) for n in (10, 80, 81, 90, 100, 120)] == close([1, 1, 0.95, 0.5, 0, -1])
    halved = RewardShapingConfig(enabled=True, stop_properly_penalty_coef=0.5)
    replies = [(1, False), (0.8, True), (-1, True), (0.4, False)]
    assert [shape(reward, 1, cut, halved, 0) for reward, cut in replies] == [1, 0.4, -1, 0.4]
    assert groups_with_spread([1, 1, 0, None, 0, 1], [0, 0, 1, 1, 2, 2]) == [[4, 5]]


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_schedules_equal_torch_s(name):
    optimizer, kinds = torch.optim.SGD([torch.zeros(1)], lr=2.0), torch.optim.lr_scheduler
    decay = kinds.LinearLR(optimizer, 1, 0.25, 7) if name == "linear" else kinds.CosineAnnealingLR(optimizer, 7, 0.5)
    theirs = kinds.SequentialLR(optimizer, [kinds.LinearLR(optimizer, 0.1, 1, 3), decay], [3])
    ours = SchedulerConfig(name=name, warmup_steps=3, warmup_start_factor=0.1, min_lr=0.5)
    for step in range(1, 12):
        assert learning_rate(2.0, ours, step, 10) == close(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_a_mixture_keeps_to_its_weights_skips_no_row_and_goes_on_from_any_cursor():
    rng = random.Random(0)
    for _ in range(20):
        sizes, weights = [rng.randint(1, 9) for _ in range(3)], [rng.uniform(0.2, 3) for _ in range(3)]
        rows, cut = mixed_rows(1, sizes, weights, 0, 120), rng.randrange(120)
        assert rows[cut:] == mixed_rows(1, sizes, weights, cut, 120 - cut)
        for i, size in enumerate(sizes):
            counts = [Counter(rows)[sum(sizes[:i]) + row] for row in range(size)]
            assert abs(sum(counts) - 120 * weights[i] / sum(weights)) < 1.5 and max(counts) - min(counts) <= 1
