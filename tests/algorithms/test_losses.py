"""The expected numbers were computed by NeMo RL (7ea279abf) and, for aggregation, by verl (1dda039b9)."""

import pytest
import torch

from stepwell.algorithms.losses import clipped_loss, diagnostics, kl_penalty, token_weights
from stepwell.configs.loss import LossConfig

LENGTHS = [4, 3, 2]
CURRENT = torch.tensor([-0.6, -1.5, -0.9, -1.76, -0.5, -2.5, -1.1, -1.2, -0.7])
OLD = torch.tensor([-1.0, -1.0, -1.0, -2.0, -2.0, -2.0, -1.2, -1.0, -1.0])
SAMPLER = torch.tensor([-1.1, -0.9, -2.0, -2.0, -2.1, -1.0, -1.2, -1.02, -0.99])
REFERENCE = torch.tensor([-1.0, -1.2, -0.8, -2.0, -1.5, -2.0, -1.0, -1.0, -1.0])
ADVANTAGES = torch.tensor([1.0] * 4 + [-2.0] * 3 + [0.5] * 2)


def close(expected):
    return pytest.approx(expected, abs=1e-5, rel=1e-5)


def mean(values, lengths, config):
    return (torch.tensor(token_weights(lengths, config)).repeat_interleave(torch.tensor(lengths)) * values).sum()


@pytest.mark.parametrize(
    ("token_level", "loss", "gradient"),
    [
        (True, 0.85029478, [0, -0.067392295, -0.12279677, 0, 0.9959309, 0, 0.24559354, -0.045485042, 0]),
        (False, 0.90843285, [0, -0.050544221, -0.092097576, 0, 0.9959309, 0, 0.24559354, -0.068227562, 0]),
    ],
)
def test_clipped_loss_and_gradient(token_level, loss, gradient):
    config = LossConfig(token_level_loss=token_level)
    current = CURRENT.clone().requires_grad_()
    losses, is_clipped = clipped_loss(current, OLD, ADVANTAGES, LENGTHS, config)
    total = mean(losses, LENGTHS, config)
    total.backward()
    assert total.item() == close(loss)
    assert current.grad.tolist() == close(gradient)
    assert is_clipped.tolist() == [value == 0 for value in gradient]


def test_a_masked_sample_leaves_the_denominator():
    kept = [0, 1, 2, 3, 7, 8]
    current = CURRENT[kept].requires_grad_()
    total = mean(clipped_loss(current, OLD[kept], ADVANTAGES[kept], [4, 2], LossConfig())[0], [4, 2], LossConfig())
    total.backward()
    assert total.item() == close(-0.85351116)
    assert current.grad.tolist() == close([0, -0.10108844, -0.18419515, 0, -0.068227563, 0])


def test_the_two_clip_bounds_are_independent():
    config = LossConfig(ratio_clip_min=0.1, ratio_clip_max=0.3)
    losses, _ = clipped_loss(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.tensor([1.0, -1.0]), [2], config)
    assert losses.tolist() == close([-1.3, 0.9])


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("k1", [0.0, -0.5, 1.0, -5.0, 10.0, -10.0]),
        ("k2", [0.0, 0.125, 0.5, 10.0, 10.0, 10.0]),
        ("k3", [0.0, 0.14872127, 0.36787944, 10.0, 10.0, 10.0]),
    ],
)
def test_kl_estimators(estimator, expected):
    current = torch.tensor([-1.0, -2.0, -0.5, -6.0, -1.0, -30.0])
    reference = torch.tensor([-1.0, -1.5, -1.5, -1.0, -26.0, -1.0])
    assert kl_penalty(current, reference, estimator).tolist() == close(expected)


def test_the_kl_gradient_is_that_of_the_true_divergence():
    current = CURRENT.clone().requires_grad_()
    penalty = mean(kl_penalty(current, REFERENCE, "k3"), LENGTHS, LossConfig())
    (0.1 * penalty).backward()
    assert penalty.item() == close(0.081774471)
    expected = [0.004444, -0.003333, -0.001111, 0.002667, 0.011111, -0.005556, -0.001111, -0.002222, 0.003333]
    assert current.grad.tolist() == close(expected)


@pytest.mark.parametrize(("token_level", "expected"), [(True, 3.5), (False, 4.0)])
def test_aggregation(token_level, expected):
    assert mean(torch.arange(1.0, 7.0), [4, 2], LossConfig(token_level_loss=token_level)).item() == close(expected)


def test_diagnostics():
    means = {name: values.mean().item() for name, values in diagnostics(CURRENT, OLD, SAMPLER).items()}
    assert means == close(
        {
            "approx_entropy": 1.437939,
            "probs_ratio": 1.4263062,
            "token_mult_prob_error": 1.4202587,
            "gen_kl_error": 0.12239908,
        }
    )


def test_diagnostics_stay_finite_when_the_sampler_is_far_off():
    values = diagnostics(torch.tensor([-1.0]), torch.tensor([-500.0]), torch.tensor([-200.0]))
    assert all(value.isfinite().all() for value in values.values())
