"""Causal attention over vLLM's paged KV cache. Names and argument orders are those of `vllm._cpu_ops`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True)
class Batch:
    """Requests with equally many new tokens, which attend in one call."""

    requests: Tensor
    tokens: Tensor
    """The indices of the requests' new tokens in this step's input, as (requests, new tokens)."""
    mask: Tensor
    """The additive causal mask, as (requests, 1, new tokens * queries per key head, longest sequence)."""


def get_scheduler_metadata(
    num_requests: int,
    heads: int,
    key_heads: int,
    head_size: int,
    lengths: Tensor,
    dtype: torch.dtype,
    starts: Tensor,
    *unused: Any,
) -> list[Batch]:
    """Groups the requests into batches. vLLM calls this once a step, and hands the result to every layer."""
    counts = starts[: num_requests + 1].diff()
    batches = []
    for count in counts.unique().tolist():
        requests = (counts == count).nonzero()[:, 0]
        positions = lengths[requests, None] - count + torch.arange(count).repeat_interleave(heads // key_heads)
        future = torch.arange(int(lengths[requests].max())) > positions[:, None, :, None]
        mask = torch.zeros(future.shape, dtype=dtype).masked_fill_(future, -torch.inf)
        batches.append(Batch(requests, starts[requests, None] + torch.arange(count), mask))
    return batches


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *unused: Any
) -> None:
    pages = as_pages(key_cache)
    pages[slots // pages.shape[1], slots % pages.shape[1]] = torch.stack([key, value], dim=1)[: len(slots)]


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
    batches: list[Batch],
    sinks: Tensor | None,
    *unused: Any,
) -> None:
    if not causal or sliding_window > 0 or softcap or alibi_slopes is not None or sinks is not None:
        raise NotImplementedError("On a CPU, vLLM has only plain causal attention.")
    pages = as_pages(key_cache)
    _, page_size, _, key_heads, head_size = pages.shape
    for batch in batches:
        (rows, count), length = batch.tokens.shape, batch.mask.shape[-1]
        blocks = block_table[batch.requests, : -(-length // page_size)]
        cached = pages.index_select(0, blocks.flatten()).view(rows, -1, 2, key_heads, head_size)
        keys, values = cached[:, :length].permute(2, 0, 3, 1, 4)
        # The queries that share a key head pose as further tokens, so keys and values are read once.
        queries = query[batch.tokens].view(rows, count, key_heads, -1, head_size).transpose(1, 2).flatten(2, 3)
        attended = scaled_dot_product_attention(queries, keys, values, batch.mask, scale=scale)
        output[batch.tokens] = attended.unflatten(2, (count, -1)).transpose(1, 2).flatten(2, 3)


def as_pages(key_cache: Tensor) -> Tensor:
    """The memory of both caches as (blocks, tokens, key or value, heads, head size).

    Only our kernels look inside a block, and in this order a sequence is gathered with one copy.
    """
    blocks, heads, tokens, size = key_cache.shape
    strides = (key_cache.stride(0), 2 * heads * size, heads * size, size, 1)
    return key_cache.as_strided((blocks, tokens, 2, heads, size), strides)
