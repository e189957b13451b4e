"""Attention over a packed row whose sequences are short, by batched products.

The CPU's flash kernel works on one head of one sequence at a time, and autograd keeps a copy of the prompt's keys for
each reply. Here the heads that share a key go into one product, and the backward pass gathers the copies again.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.models.linear import batched_products_by_onednn

MAX_SCORES = 2**22
"""Of one block, all of which exist at once. Longer sequences take the flash kernel, which skips masked scores."""
_WORTH_COMPILING = 2**18
"""The scores of a block from which oneDNN, over some dozens of layers, gains more than it takes to compile."""


def is_short(tree: TreeAttention, heads: int) -> bool:
    return all(heads * queries.numel() * keys.shape[1] <= MAX_SCORES for queries, keys in tree.blocks)


class ShortAttention:
    """The layout of one row, which all layers share. Its indices are `token * key_heads + head`."""

    def __init__(self, tree: TreeAttention, heads: int, key_heads: int) -> None:
        def by_head(tokens: Tensor) -> Tensor:
            return (tokens[:, None] * key_heads + torch.arange(key_heads)[:, None]).flatten(0, 1)

        self.key_heads = key_heads
        self.blocks: list[tuple[Tensor, Tensor, Tensor]] = []
        """Queries and keys as (sequences x key heads, length), and the mask."""
        places, start = [], 0
        for queries, keys in tree.blocks:
            (count, length), width = queries.shape, keys.shape[1]
            mask = torch.full((length, width), -torch.inf).triu_(width - length + 1)
            self.blocks.append((by_head(queries), by_head(keys), mask.repeat_interleave(heads // key_heads, 0)))
            own = torch.arange(start, start := start + queries.numel() * key_heads)
            places.append(own.view(count, key_heads, length).transpose(1, 2).flatten(0, 1))
        self.outputs = torch.cat(places)[tree.outputs].flatten()
        """Where each token's result is among those of all blocks."""
        self.sizes = [queries.numel() for queries, _, _ in self.blocks]

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output: Tensor = _Attend.apply(query, key, value, scale, self)
        return output

    def softmax(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Iterator[tuple[Tensor, ...]]:
        """For each block: its scaled queries, its keys and values, and the attention weights.

        The caller's products on a block go to the same library as these.
        """
        size, rows = query.shape[-1], len(query) * self.key_heads
        for queries, keys, mask in self.blocks:
            q, k, v = (
                each.view(rows, -1).index_select(0, index.flatten()).view(len(index), -1, size)
                for each, index in ((query, queries), (key, keys), (value, keys))
            )
            with batched_products_by_onednn() if len(q) * mask.numel() >= _WORTH_COMPILING else nullcontext():
                yield q, k, v, (q.mul_(scale) @ k.mT).add_(mask).softmax(-1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, row: ShortAttention) -> Tensor:
        ctx.arguments = scale, row
        ctx.save_for_backward(query, key, value)
        outputs = query.new_empty(sum(row.sizes), query[0].numel() // row.key_heads)
        for (q, _, v, weights), own in zip(
            row.softmax(query, key, value, scale), outputs.split(row.sizes), strict=True
        ):
            torch.bmm(weights, v, out=own.view_as(q))
        return outputs.index_select(0, row.outputs).view_as(query)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (scale, row), (query, key, value) = ctx.arguments, ctx.saved_tensors
        size, rows = query.shape[-1], gradient.reshape(len(row.outputs), -1)
        # Each block's gradient is replaced by that of its queries. Results that were dropped have none.
        spread = rows.new_zeros(sum(row.sizes), rows.shape[1]).index_put_((row.outputs,), rows)
        to_key, to_value = torch.zeros_like(key), torch.zeros_like(value)
        blocks = zip(row.softmax(query, key, value, scale), spread.split(row.sizes), row.blocks, strict=True)
        for (q, k, v, weights), own, (_, keys, _) in blocks:
            own = own.view_as(q)
            to_value.view(-1, size).index_add_(0, keys.flatten(), (weights.mT @ own).view(-1, size))
            to_scores = torch.ops.aten._softmax_backward_data(own @ v.mT, weights, -1, weights.dtype)
            to_key.view(-1, size).index_add_(0, keys.flatten(), (to_scores.mT @ q).view(-1, size))
            torch.bmm(to_scores, k, out=own)
        return spread.index_select(0, row.outputs).view_as(query).mul_(scale), to_key, to_value, None, None
