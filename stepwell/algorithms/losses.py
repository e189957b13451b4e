"""The clipped policy-gradient loss. Tensors are flat, with one entry per reply token and no padding."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from stepwell.configs.loss import LossConfig

MAX_LOG_RATIO = 20.0
MAX_KL = 10.0


def token_weights(reply_lengths: Sequence[int], config: LossConfig) -> list[float]:
    """What one token of each reply counts for in the mean over a whole optimizer batch.

    With these weights, micro-batch losses add up to the batch's loss however it is split.
    """
    if config.token_level_loss:
        total = config.tokens_per_reply * len(reply_lengths) if config.tokens_per_reply else sum(reply_lengths)
        return [1 / total for _ in reply_lengths]
    return [1 / (length * len(reply_lengths)) for length in reply_lengths]


def clipped_loss(
    current: Tensor, old: Tensor, advantages: Tensor, reply_lengths: Sequence[int], config: LossConfig
) -> tuple[Tensor, Tensor]:
    """The policy's loss per token, and where a clip takes effect."""
    if config.disable_ppo_ratio:
        return -advantages * current, torch.zeros_like(current, dtype=torch.bool)
    log_ratio = current - old
    ratio = (reply_means(log_ratio, reply_lengths) if config.sequence_level_importance_ratios else log_ratio).exp()
    bounded = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    if config.use_cispo:
        return -advantages * bounded.detach() * current, bounded != ratio
    plain, clipped = -advantages * ratio, -advantages * bounded
    is_clipped = clipped > plain
    losses = torch.where(is_clipped, clipped, plain)
    if config.ratio_clip_c:
        is_capped = (advantages < 0) & (ratio > config.ratio_clip_c)
        losses, is_clipped = torch.where(is_capped, -advantages * config.ratio_clip_c, losses), is_clipped | is_capped
    return losses, is_clipped


def importance_weights(old: Tensor, sampler: Tensor, reply_lengths: Sequence[int], config: LossConfig) -> Tensor:
    """What corrects each token for having been drawn by the sampler, and not by the old policy."""
    if not config.use_importance_sampling_correction:
        return torch.ones_like(old)
    log_weights = _log_ratio(old, sampler)
    weights, kind = log_weights.exp(), config.truncated_importance_sampling_type or "tis"
    low = config.truncated_importance_sampling_ratio_min or 0.0
    high = config.truncated_importance_sampling_ratio or math.inf
    if kind == "tis":
        return weights.clamp(low, high)
    judged = weights if kind == "icepop" else reply_means(log_weights, reply_lengths).exp()
    return torch.where((low <= judged) & (judged <= high), weights, 0.0)


def reply_means(values: Tensor, reply_lengths: Sequence[int]) -> Tensor:
    """For each token, the mean over its reply."""
    return torch.cat([reply.mean().expand(len(reply)) for reply in values.split(list(reply_lengths))])


def kl_penalty(current: Tensor, reference: Tensor, estimator: Literal["k1", "k2", "k3"]) -> Tensor:
    """A per-token estimate of KL(current || reference)."""
    gap = _log_ratio(reference, current)
    estimate = -gap if estimator == "k1" else gap.square() / 2 if estimator == "k2" else _k3(gap)
    # This factor is 1. Its gradient accounts for the tokens having been drawn from the current policy.
    score = (current - current.detach()).exp()
    return (estimate * score).clamp(-MAX_KL, MAX_KL)


def diagnostics(current: Tensor, old: Tensor, sampler: Tensor) -> dict[str, Tensor]:
    """Per-token values whose means show the policy's entropy, its drift and its distance from the sampler."""
    mismatch = _log_ratio(old, sampler)
    return {
        "approx_entropy": -_log_ratio(current, sampler).exp() * current,
        "probs_ratio": _log_ratio(current, old).exp(),
        "token_mult_prob_error": mismatch.abs().exp(),
        "gen_kl_error": _k3(mismatch),
    }


def _log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _k3(log_ratio: Tensor) -> Tensor:
    return log_ratio.expm1() - log_ratio
