"""The LM head and the logprobs of given tokens, from each tensor-parallel rank's part of the vocabulary."""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stepwell.algorithms.sampling import Logprobs, dropped_tokens, token_logprobs
from stepwell.configs.policy import SamplingConfig
from stepwell.workers.training.megatron.model import Stage
from stepwell.workers.training.protocol import Forward
from stepwell.workers.training.scores import score_in_chunks


def score(model: Stage, hidden: Tensor, sources: Tensor, targets: Tensor, forward: Forward) -> Logprobs:
    """The logprobs of `targets`, from the indices `sources` of the last stage's output. Equal on all tensor ranks."""
    group = model.tp_group
    if model.config.sequence_parallel:
        features = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)[sources, 0]
    else:
        features = tensor_parallel.copy_to_tensor_model_parallel_region(hidden[sources, 0], group=group)

    def score_chunk(features: Tensor, targets: Tensor) -> Logprobs:
        logits = nn.functional.linear(features, _IntoMainGrad.apply(model.head_weight()))
        if group.size() == 1:
            return token_logprobs(logits, targets, forward.sampling)
        return _from_shards(logits, targets, forward.sampling, group)

    return score_in_chunks(score_chunk, features, targets, forward.logprob_chunk_size)


class _IntoMainGrad(torch.autograd.Function):
    """Autograd would sum the chunks' gradients in the weight's own type, which may be bfloat16."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        ctx.weight.main_grad.add_(gradient)


def _from_shards(logits: Tensor, targets: Tensor, sampling: SamplingConfig, group: ProcessGroup) -> Logprobs:
    logits, width = logits.float() / sampling.temperature, logits.shape[1]
    is_target = torch.arange(width, device=logits.device) == targets[:, None] - width * group.rank()
    full = _logprob(logits, is_target, group)
    if sampling.top_k is None and sampling.top_p == 1:
        return Logprobs(full, full)
    # As in `token_logprobs`, the target stays even if it has slipped past the cut.
    dropped = (logits < _sampling_threshold(logits.detach(), sampling, group)) & ~is_target
    return Logprobs(_logprob(logits.masked_fill(dropped, -math.inf), is_target, group), full)


def _logprob(logits: Tensor, is_target: Tensor, group: ProcessGroup) -> Tensor:
    highest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(highest, dist.ReduceOp.MAX, group)
    logits = logits - highest
    own = torch.stack([logits.where(is_target, 0).sum(-1), logits.exp().sum(-1)])
    sums: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(own, group=group)
    return sums[0] - sums[1].log()


def _sampling_threshold(logits: Tensor, sampling: SamplingConfig, group: ProcessGroup) -> Tensor:
    """The lowest logit that sampling keeps. It gathers each rank's top k, or for top-p alone all logits."""
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        logits = logits.topk(sampling.top_k).values
    parts = [torch.empty_like(logits) for _ in range(group.size())]
    dist.all_gather(parts, logits, group)
    best = torch.cat(parts, dim=1)
    if (dropped := dropped_tokens(best, sampling)) is not None:
        best.masked_fill_(dropped, math.inf)
    return best.amin(-1, keepdim=True)
