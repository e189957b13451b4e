"""The pass without gradients that opens an update, where masks or advantages depend on the old policy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.algorithms.losses import diagnostics, kl_penalty
from stepwell.configs.algorithm import UpdateSettings
from stepwell.workers.training.sample import Sample


class Surveyed(NamedTuple):
    """One sample, in few enough numbers for every rank to get everyone's."""

    error: float
    tokens: int
    total: float
    """Of its tokens' advantages."""
    squares: float


def survey(sample: Sample, old: Tensor, settings: UpdateSettings) -> Surveyed:
    def own(values: object) -> Tensor:
        tensor = torch.as_tensor(values).double() if isinstance(values, Tensor) else torch.tensor(values).double()
        return tensor if sample.is_generated is None else tensor[torch.tensor(sample.is_generated, dtype=torch.bool)]

    sampler, old = own(old if sample.sampler_logprobs is None else sample.sampler_logprobs), own(old)
    advantages = torch.full_like(old, sample.advantage or 0)
    if settings.loss.use_kl_in_reward:
        advantages = less_kl(advantages, old, own(sample.reference_logprobs), settings)
    error = diagnostics(old, old, sampler)["token_mult_prob_error"].mean()
    return Surveyed(float(error), len(old), float(advantages.sum()), float(advantages.square().sum()))


def less_kl(advantages: Tensor, old: Tensor, reference: Tensor, settings: UpdateSettings) -> Tensor:
    loss = settings.loss
    return advantages - loss.reference_policy_kl_penalty * kl_penalty(old, reference, loss.reference_policy_kl_type)


class Whitening(NamedTuple):
    """Over all tokens of the step."""

    mean: float
    scale: float

    @classmethod
    def of(cls, samples: Sequence[Surveyed]) -> "Whitening":
        tokens = max(1, sum(each.tokens for each in samples))
        mean = math.fsum(each.total for each in samples) / tokens
        variance = math.fsum(each.squares for each in samples) / tokens - mean**2
        return cls(mean, max(variance, 1e-8) ** -0.5)

    def advantages(self, advantages: Tensor, old: Tensor, reference: Tensor, settings: UpdateSettings) -> Tensor:
        low, high = settings.advantage_clip
        whitened = (less_kl(advantages, old, reference, settings) - self.mean) * self.scale
        return whitened.clamp(-math.inf if low is None else low, high)
