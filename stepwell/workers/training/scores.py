"""A micro-batch's logprobs, computed in parts."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stepwell.algorithms.sampling import Logprobs


def score_in_chunks(
    score: Callable[[Tensor, Tensor], Logprobs], features: Tensor, targets: Tensor, size: int
) -> Logprobs:
    *earlier, last = zip(features.split(size), targets.split(size), strict=True)
    # The backward pass recomputes one chunk's logits at a time. It starts with the last, which can stay.
    chunks = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier] + [score(*last)]
    if chunks[-1].full is chunks[-1].truncated:
        return _combine(chunks, torch.cat)
    # Stacked, both get a gradient. What is recomputed for one that the loss ignores would otherwise stay to the end.
    return Logprobs(*torch.cat([torch.stack(chunk) for chunk in chunks], dim=1))


def join_scores(own: Logprobs, scored: Tensor, count: int, group: dist.ProcessGroup) -> Logprobs:
    """All `count` values on every rank. Each rank's gradient goes to its own, so the loss counts once."""

    def join(values: list[Tensor]) -> Tensor:
        joined = values[0].new_zeros(count).index_copy(0, scored, values[0].detach())
        dist.all_reduce(joined, group=group)
        return joined.index_copy(0, scored, values[0])

    return _combine([own], join)


def _combine(parts: Sequence[Logprobs], join: Callable[[list[Tensor]], Tensor]) -> Logprobs:
    truncated = join([part.truncated for part in parts])
    if parts[-1].full is parts[-1].truncated:
        return Logprobs(truncated, truncated)
    return Logprobs(truncated, join([part.full for part in parts]))
