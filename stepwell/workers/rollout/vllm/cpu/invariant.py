"""A CPU worker with which a token's bits depend neither on the batch nor on whether it is prefilled or decoded.

A kernel's order of summation, its split over threads and its scalar tail all follow from the shape that it is given.
So every kernel here that rounds by any of those gets a shape that the token alone decides.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.v1.worker.cpu import logprob

from stepwell.workers.models.linear import has_onednn, prepacked_linear
from stepwell.workers.rollout.vllm.cpu.attention import as_pages
from stepwell.workers.rollout.vllm.cpu.worker import TorchCpuWorker

_BLOCK_ROWS = 16


class InvariantCpuWorker(TorchCpuWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        utils.cpu_unquantized_gemm = _linear
        for kernel in (get_scheduler_metadata, cpu_attention_with_kv_cache):
            setattr(torch.ops._C, kernel.__name__, kernel)
        SiluAndMul.forward_native = staticmethod(_by_row(SiluAndMul.forward_native))  # type: ignore[method-assign]
        logprob.compute_token_logprobs = _by_row(logprob.compute_token_logprobs)
        CpuCommunicator.all_reduce = _sum_in_rank_order  # type: ignore[method-assign]


def get_scheduler_metadata(
    num_requests: int,
    heads: int,
    key_heads: int,
    head_size: int,
    lengths: Tensor,
    dtype: torch.dtype,
    starts: Tensor,
    *unused: Any,
) -> list[tuple[range, int]]:
    """For each request, the indices of its new tokens in this step's input, and its length with them."""
    bounds = starts[: num_requests + 1].tolist()
    return [(range(bounds[i], bounds[i + 1]), length) for i, length in enumerate(lengths[:num_requests].tolist())]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    requests: list[tuple[range, int]],
    sinks: Tensor | None,
    *unused: Any,
) -> None:
    """Each token attends in a call of its own, to exactly the keys up to it."""
    if not causal or sliding_window > 0 or softcap or alibi_slopes is not None or sinks is not None:
        raise NotImplementedError("On a CPU, vLLM has only plain causal attention.")
    pages = as_pages(key_cache)
    _, page_size, _, key_heads, head_size = pages.shape
    queries = query.view(len(query), 1, key_heads, -1, head_size).unbind()
    attended = []
    for blocks, (tokens, length) in zip(block_table, requests, strict=False):
        cached = pages.index_select(0, blocks[: -(-length // page_size)]).view(1, -1, 2, key_heads, head_size)
        keys, values = cached.permute(2, 0, 3, 1, 4)
        for seen, token in enumerate(tokens, length - len(tokens) + 1):
            # The copy is aligned alike for every token, which MKL's rounding depends on.
            arguments = queries[token].clone(), keys.narrow(2, 0, seen), values.narrow(2, 0, seen)
            attended.append(scaled_dot_product_attention(*arguments, scale=scale))
    output[: len(attended)] = torch.cat(attended).flatten(1, 2)


def _linear(layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.flatten(0, -2)
    padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % _BLOCK_ROWS)).contiguous()
    # With the weight as the left operand, a block's rows are the lanes of a vector, and the weight is not repacked.
    product = prepacked_linear if x.dtype == torch.float32 and has_onednn() else nn.functional.linear
    blocks = x.new_empty(len(padded), len(weight))
    for block, result in zip(padded.split(_BLOCK_ROWS), blocks.split(_BLOCK_ROWS), strict=True):
        result.copy_(product(weight, block, None).T)
    output = blocks[: len(rows)].view(*x.shape[:-1], -1)
    return output if bias is None else output + bias


def _by_row(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """All dimensions but the last count rows: models that vLLM takes from transformers have one for the batch too."""

    def apply(*tensors: Tensor) -> Tensor:
        rows = zip(*(tensor.flatten(0, -2).split(1) for tensor in tensors), strict=True)
        return torch.cat([function(*row) for row in rows]).view(*tensors[0].shape[:-1], -1)

    return apply


def _sum_in_rank_order(self: CpuCommunicator, input_: Tensor) -> Tensor:
    """In gloo's ring, the rank that a sum starts from depends on where in the tensor the element lies."""
    parts: Tensor = self.all_gather(input_[None], dim=0)
    first, *others = parts.unbind()
    return sum(others, first)
