"""The loss of one optimizer call, micro-batch by micro-batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stepwell.algorithms.losses import clipped_loss, diagnostics, importance_weights, kl_penalty
from stepwell.algorithms.sampling import Logprobs
from stepwell.configs.algorithm import UpdateSettings
from stepwell.configs.loss import LossConfig
from stepwell.errors import RunFailed
from stepwell.workers.training.sample import Sample
from stepwell.workers.training.survey import Whitening


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """A micro-batch. Tensors are flat, with an entry per generated token: split them by `reply_lengths`."""

    logprobs: Tensor
    """Of the current policy, with gradients, under top-k and top-p."""
    full_logprobs: Tensor
    """The same over the whole vocabulary."""
    old_logprobs: Tensor
    """Of the policy before this step."""
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    """Only with a KL term."""
    advantages: Tensor
    reply_lengths: list[int]
    config: LossConfig


TokenLoss = Callable[[LossInputs], Tensor]


def grpo_loss(inputs: LossInputs) -> Tensor:
    losses, _ = _clipped(inputs)
    losses = losses * importance_weights(
        inputs.old_logprobs, inputs.sampler_logprobs, inputs.reply_lengths, inputs.config
    )
    return (
        losses if inputs.config.use_kl_in_reward else losses + inputs.config.reference_policy_kl_penalty * _kl(inputs)
    )


def _clipped(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    return clipped_loss(inputs.logprobs, inputs.old_logprobs, inputs.advantages, inputs.reply_lengths, inputs.config)


def _kl(inputs: LossInputs) -> Tensor:
    if inputs.reference_logprobs is None:
        return torch.zeros_like(inputs.logprobs)
    return kl_penalty(inputs.full_logprobs, inputs.reference_logprobs, inputs.config.reference_policy_kl_type)


class Objective:
    """A `LossFunction` over one replica's `samples`. It sums up metrics as it goes."""

    def __init__(
        self,
        samples: Sequence[Sample],
        weights: Sequence[float],
        settings: UpdateSettings,
        loss: TokenLoss,
        whitening: Whitening | None,
    ) -> None:
        """`weights` says what one token of each sample counts for."""
        self.samples = samples
        self.old_logprobs: list[Tensor] | None = None
        self.sums: dict[str, Tensor | float] = defaultdict(float)
        self._weights, self._settings, self._loss, self._whitening = weights, settings, loss, whitening

    def __call__(self, micro_batch: Sequence[int], logprobs: Logprobs) -> Tensor:
        samples, device = [self.samples[i] for i in micro_batch], logprobs.full.device
        masks = [np.broadcast_to(True if s.is_generated is None else s.is_generated, len(s.reply_ids)) for s in samples]
        kept = np.flatnonzero(np.concatenate(masks))  # selected, not multiplied, so that a NaN elsewhere stays there
        places = torch.from_numpy(kept).to(device)

        def per_token(values: Sequence[object]) -> Tensor:
            spread = [np.broadcast_to(np.asarray(v, np.float32), len(m)) for v, m in zip(values, masks, strict=True)]
            return torch.from_numpy(np.concatenate(spread)[kept]).to(device)

        current = logprobs.truncated.index_select(0, places)
        old = (
            current.detach()
            if self.old_logprobs is None
            else per_token([self.old_logprobs[i].numpy() for i in micro_batch])
        )
        sampled, advantages = [s.sampler_logprobs for s in samples], per_token([s.advantage for s in samples])
        reference = None
        if self._settings.loss.reference_policy_kl_penalty:
            if any(sample.reference_logprobs is None for sample in samples):
                raise ValueError("A KL term needs reference logprobs for every scored sample.")
            reference = per_token([sample.reference_logprobs for sample in samples])
            if self._whitening:
                advantages = self._whitening.advantages(advantages, old, reference, self._settings)
        inputs = LossInputs(
            logprobs=current,
            full_logprobs=logprobs.full.index_select(0, places),
            old_logprobs=old,
            sampler_logprobs=old if any(each is None for each in sampled) else per_token(sampled),
            reference_logprobs=reference,
            advantages=advantages,
            reply_lengths=[int(np.count_nonzero(mask)) for mask in masks],
            config=self._settings.loss,
        )
        weights, losses = per_token([self._weights[i] for i in micro_batch]), self._loss(inputs)
        if not isinstance(losses, Tensor) or losses.shape != current.shape or not losses.requires_grad:
            raise RunFailed("A worker's `loss` must return one loss per token, computed from `inputs.logprobs`.")
        loss = (weights * losses).sum()
        self._measure(inputs, weights, loss)
        return loss

    @torch.no_grad()
    def _measure(self, inputs: LossInputs, weights: Tensor, loss: Tensor) -> None:
        _, is_clipped = _clipped(inputs)
        measured = diagnostics(inputs.logprobs, inputs.old_logprobs, inputs.sampler_logprobs)
        measured |= {"loss": loss, "kl_penalty": weights * _kl(inputs), "clip_fraction": is_clipped}
        for name, values in measured.items():
            self.sums[name] += values.sum(dtype=torch.float64)
