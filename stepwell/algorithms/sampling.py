"""The sampling distribution. Generator and trainer both get it from here, so they agree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepwell.configs.policy import SamplingConfig

_BLOCK = 128
_BELOW_ONE = 1 - 2**-52


class Logprobs(NamedTuple):
    """Per-token log-probabilities at the sampling temperature."""

    truncated: Tensor
    """Renormalised under top-k and top-p and without banned tokens, as the tokens were sampled."""
    full: Tensor
    """Normalised over the whole vocabulary, without top-k and top-p."""


def sample(logits: Tensor, uniforms: Tensor, sampling: SamplingConfig | None) -> tuple[Tensor, Tensor]:
    """One token per row and its logprob, by inverse CDF from float64 `uniforms` in [0, 1). None is greedy."""
    if sampling is None:
        tokens = logits.argmax(-1)
        return tokens, _pick(logits.float().log_softmax(-1), tokens)
    logits = _scale(logits, sampling)
    if (dropped := dropped_tokens(logits, sampling)) is not None:
        logits = logits.masked_fill(dropped, -math.inf)
    probabilities = logits.softmax(-1)
    if spare := -logits.shape[-1] % _BLOCK:
        probabilities = pad(probabilities, (0, spare))
    # First a block of tokens and then a token in it, since a running sum over the whole vocabulary is slow.
    blocks = probabilities.view(len(logits), -1, _BLOCK)
    block, uniforms = _invert_cdf(blocks.sum(-1), uniforms[:, None])
    place, _ = _invert_cdf(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], uniforms)
    tokens = (block * _BLOCK + place)[:, 0]
    return tokens, _pick(probabilities, tokens).log()


def _invert_cdf(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The index whose mass each uniform falls in, and how far into that mass, which is a uniform again."""
    # A float32 sum near 1 would swallow the many tokens whose probability is below 6e-8.
    cdf = pad(masses.cumsum(-1, dtype=torch.float64), (1, 0))
    target = uniforms * cdf[:, -1:]
    end = torch.searchsorted(cdf, target, right=True)
    low, high = cdf.gather(-1, index := end - 1), cdf.gather(-1, end)
    return index, ((target - low) / (high - low)).clamp(max=_BELOW_ONE)


def token_logprobs(logits: Tensor, tokens: Tensor, sampling: SamplingConfig, banned: Sequence[int] = ()) -> Logprobs:
    """The differentiable logprobs of one given token per row. `banned` tokens are removed before top-k and top-p."""
    logits = _scale(logits, sampling)
    full = _pick(logits.log_softmax(-1), tokens)
    allowed = logits.detach()
    if banned:
        allowed = allowed.index_fill(-1, torch.tensor(banned, device=logits.device), -math.inf)
    dropped = dropped_tokens(allowed, sampling)
    if banned:
        dropped = allowed.isneginf() if dropped is None else dropped | allowed.isneginf()
    if dropped is None:
        return Logprobs(full, full)
    # Rounding or an earlier optimizer call can push a sampled token past the cut.
    dropped.scatter_(-1, tokens[:, None], False)
    return Logprobs(_pick(logits.masked_fill(dropped, -math.inf).log_softmax(-1), tokens), full)


def _scale(logits: Tensor, sampling: SamplingConfig) -> Tensor:
    return logits.float() if sampling.temperature == 1 else logits.float() / sampling.temperature


def dropped_tokens(logits: Tensor, sampling: SamplingConfig) -> Tensor | None:
    """The tokens that top-k and then top-p remove. Ties with the last kept token stay."""
    vocabulary = logits.shape[-1]
    top_k = min(sampling.top_k or vocabulary, vocabulary)
    if top_k == vocabulary and sampling.top_p == 1:
        return None
    best = logits.topk(top_k).values
    if sampling.top_p == 1:
        return logits < best[:, -1:]
    mass = best.softmax(-1).cumsum(-1, dtype=torch.float64)
    last = (mass[:, :-1] < sampling.top_p).sum(-1, keepdim=True)
    return logits < best.gather(-1, last)


def _pick(logprobs: Tensor, tokens: Tensor) -> Tensor:
    return logprobs.gather(-1, tokens[:, None])[:, 0]
