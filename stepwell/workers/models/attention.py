"""Attention over a packed row of trees, each `[prompt, reply 1, ..., reply G]`.

A token sees its prompt and the earlier part of its own reply. The row has no mask. Instead it is
gathered into blocks that ordinary causal kernels can take: a prompt, or its replies of similar length.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

FREE_PADDING = 16
"""Replies up to this long share a block whatever their lengths: another call costs more than the padding."""
MAX_KEY_COPIES = 8
"""Gathered keys are kept for the backward pass up to this multiple of the row's length, else recomputed."""


@dataclass(frozen=True)
class _Block:
    queries: Tensor
    """Indices into the row, as (sequences, length). A short sequence repeats its last index."""
    keys: Tensor
    """As `queries`, with the prompt's indices in front of each reply."""
    mask: Tensor | None


class TreeAttention:
    """The layout of one row, which all layers share. A tree is a prompt's length and its replies' lengths."""

    def __init__(self, trees: Sequence[tuple[int, Sequence[int]]], device: torch.device, dtype: torch.dtype) -> None:
        self._blocks: list[_Block] = []
        positions: list[int] = []
        for prompt_length, reply_lengths in trees:
            prompt = torch.arange(len(positions), len(positions) + prompt_length)[None]
            positions += range(prompt_length)
            self._blocks.append(_Block(prompt, prompt, None))
            replies = []
            for length in reply_lengths:
                replies.append(range(len(positions), len(positions) + length))
                positions += range(prompt_length, prompt_length + length)
            for queries in _pad_by_length(replies):
                keys = torch.cat([prompt.expand(len(queries), -1), queries], dim=1)
                mask = _causal_mask(queries.shape[1], keys.shape[1], device, dtype)
                self._blocks.append(_Block(queries, keys, mask))
        gathered = torch.cat([block.queries.flatten() for block in self._blocks])
        # Padding repeats an index after its real occurrence, so the first one is the one to keep.
        first = torch.zeros(len(positions), dtype=torch.long).scatter_reduce(
            0, gathered, torch.arange(len(gathered)), "amin", include_self=False
        )
        self.positions = torch.tensor(positions, device=device)
        self._queries = gathered.to(device)
        self._keys = torch.cat([block.keys.flatten() for block in self._blocks]).to(device)
        self._outputs = first.to(device)

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if torch.is_grad_enabled() and len(self._keys) > MAX_KEY_COPIES * len(self.positions):
            output: Tensor = checkpoint(self._attend, query, key, value, scale, use_reentrant=False)
            return output
        return self._attend(query, key, value, scale)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if query.is_cuda and query.dtype == torch.float32:
            # CUDA's only fused float32 kernel does not take grouped heads.
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        query_shapes = [block.queries.shape for block in self._blocks]
        key_shapes = [block.keys.shape for block in self._blocks]
        outputs = []
        for block, q, k, v in zip(
            self._blocks,
            _gather(query, self._queries, query_shapes),
            _gather(key, self._keys, key_shapes),
            _gather(value, self._keys, key_shapes),
            strict=True,
        ):
            grouped = q.shape[1] != k.shape[1]
            output = scaled_dot_product_attention(
                q, k, v, block.mask, is_causal=block.mask is None, scale=scale, enable_gqa=grouped
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._outputs)


def _gather(row: Tensor, indices: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    # One gather for all blocks, because the backward pass of each would allocate a whole row.
    parts = row.index_select(0, indices).split([shape.numel() for shape in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _pad_by_length(replies: Sequence[range]) -> list[Tensor]:
    """Stacks the replies' indices into a few rectangles, none of them much more than half padding."""
    buckets: list[list[range]] = []
    for reply in sorted(filter(None, replies), key=len, reverse=True):
        if not buckets or len(buckets[-1][0]) > max(2 * len(reply), FREE_PADDING):
            buckets.append([])
        buckets[-1].append(reply)
    bounds = [torch.tensor([(reply[0], reply[-1]) for reply in bucket]) for bucket in buckets]
    return [
        torch.minimum(bound[:, :1] + torch.arange(len(bucket[0])), bound[:, 1:])
        for bucket, bound in zip(buckets, bounds, strict=True)
    ]


def _causal_mask(queries: int, keys: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Lets the last query see every key. CUDA's kernels need only the shape."""
    if device.type == "cuda":
        return causal_lower_right(queries, keys)
    # Additive and of the right type already, or each layer would keep a converted copy.
    return torch.full((queries, keys), -torch.inf, dtype=dtype).triu_(keys - queries + 1)
