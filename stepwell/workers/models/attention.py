"""Attention over a packed row of trees, each `[prompt, reply 1, ..., reply G]`.

A token sees its prompt and the earlier part of its own reply. The row has no mask. Instead it is
gathered into blocks that ordinary causal kernels can take: a prompt, or its replies of similar length.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from stepwell.workers.models.recurrent import TreeRecurrence
from stepwell.workers.models.row_layout import Tree, by_length, spans_of

MAX_KEY_COPIES = 8
"""Gathered keys are kept for the backward pass up to this multiple of the row's length, else recomputed."""
_SINK_CHANNELS = 8
"""One would do, but fused kernels want a head size that is a multiple of 8."""


class _Block(NamedTuple):
    queries: Tensor
    """Indices into the row, as (sequences, length). A short sequence repeats its last index."""
    keys: Tensor
    """As `queries`, with the prompt's indices in front of each reply."""


class TreeAttention:
    """The layout of one row, which all layers share."""

    def __init__(self, trees: Sequence[Tree], device: torch.device, dtype: torch.dtype) -> None:
        self._trees, self._device, self._dtype = trees, device, dtype
        self.blocks: list[_Block] = []
        self._masks: dict[tuple[int | None, bool], list[Tensor | None]] = {}
        self._images: Tensor | None = None
        positions: list[int] = []
        for span, replies in spans_of(trees):
            prompt = torch.arange(span.start, span.stop)[None]
            positions += range(len(span))
            self.blocks.append(_Block(prompt, prompt))
            for reply in replies:
                positions += range(len(span), len(span) + len(reply))
            for queries in map(_stacked, by_length(replies)):
                self.blocks.append(_Block(queries, torch.cat([prompt.expand(len(queries), -1), queries], dim=1)))
        gathered = torch.cat([block.queries.flatten() for block in self.blocks])
        # Padding repeats an index after its real occurrence, so the first one is the one to keep.
        first = torch.zeros(len(positions), dtype=torch.long).scatter_reduce(
            0, gathered, torch.arange(len(gathered)), "amin", include_self=False
        )
        self.positions = torch.tensor(positions, device=device)
        self._queries = gathered.to(device)
        self._keys = torch.cat([block.keys.flatten() for block in self.blocks]).to(device)
        self.outputs = first.to(device)
        """For each token, where its result is among those of all blocks."""

    def merge(self, kept: Tensor, places: Tensor) -> None:
        """Shortens the row to its `kept` tokens. Token `i` is then read from `places[i]`, which has the same history.

        Call it before any layer, and only if attention is all that mixes the model's tokens.
        """
        self.blocks = [_Block(places[queries], places[keys]) for queries, keys in self.blocks]
        kept, places = kept.to(self._device), places.to(self._device)
        self.positions, self.outputs = self.positions[kept], self.outputs[kept]
        self._queries, self._keys = places[self._queries], places[self._keys]

    @cached_property
    def recurrence(self) -> TreeRecurrence:
        return TreeRecurrence(self._trees, self._device)

    def attend_both_ways(self, is_image: Tensor, *, in_full_layers: bool) -> None:
        """An image's tokens also see its later ones: in layers with a window, or in all. Call it before any layer."""
        starts = is_image & ~pad(is_image, (1, 0))[:-1]
        self._images, self._both_ways_in_full = starts.cumsum(0) * is_image, in_full_layers

    def __call__(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`window` counts the token itself. `sinks` is, for each head, a logit that takes weight and gives nothing."""
        inputs = query, key, value, scale, window, sinks
        if torch.is_grad_enabled() and len(self._keys) > MAX_KEY_COPIES * len(self.positions):
            output: Tensor = checkpoint(self._attend, *inputs, use_reentrant=False)
            return output
        return self._attend(*inputs)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        if (kind := (window, sinks is not None)) not in self._masks:
            self._masks[kind] = [self._mask(block, *kind) for block in self.blocks]
        masks = self._masks[kind]
        is_masked = any(not isinstance(mask, CausalBias | None) for mask in masks)
        if query.is_cuda and (query.dtype == torch.float32 or is_masked):
            # CUDA's only fused kernel for float32, or for a mask, does not take grouped heads.
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        query_shapes = [block.queries.shape for block in self.blocks]
        key_shapes = [block.keys.shape for block in self.blocks]
        outputs = []
        for mask, q, k, v in zip(
            masks,
            _gather(query, self._queries, query_shapes),
            _gather(key, self._keys, key_shapes),
            _gather(value, self._keys, key_shapes),
            strict=True,
        ):
            if sinks is not None:
                q, k, v = _with_sink(q, k, v, sinks / scale)
            grouped = q.shape[1] != k.shape[1]
            output = scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
            )
            outputs.append(output[..., : value.shape[-1]].transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.outputs)

    def _mask(self, block: _Block, window: int | None, has_sink: bool) -> Tensor | None:
        """None is the kernel's own causal mask. Others are additive and typed, or each layer would keep a copy."""
        queries, keys = block.queries.shape[1], block.keys.shape[1]
        images = self._images if self._images is not None and (window or self._both_ways_in_full) else None
        has_image = images is not None and bool(images[block.queries].any())
        if not has_image and (window is None or keys <= window):
            keys += has_sink
            return None if queries == keys else _causal_mask(queries, keys, self._device, self._dtype)
        seen = torch.ones(queries, keys, dtype=torch.bool, device=self._device).tril(keys - queries)
        if has_image and images is not None:
            own = images[block.queries][:, None, :, None]
            seen = seen | ((own > 0) & (own == images[block.keys][:, None, None, :]))
        if window:
            seen = seen.triu(keys - queries - window + 1)
        return pad(torch.where(seen, 0, -torch.inf).to(self._dtype), (int(has_sink), 0))


def _with_sink(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sink is a first key with a value of zero. It alone has a further channel, in which the query has the logit."""
    channel = sinks.to(query.dtype)[:, None, None].expand(*query.shape[:-1], 1)
    query = pad(torch.cat([query, channel], -1), (0, _SINK_CHANNELS - 1))
    key, value = (pad(each, (0, _SINK_CHANNELS, 1, 0)) for each in (key, value))
    key[:, :, 0, -_SINK_CHANNELS] = 1
    return query, key, value


def _gather(row: Tensor, indices: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    # One gather for all blocks, because the backward pass of each would allocate a whole row.
    parts = row.index_select(0, indices).split([shape.numel() for shape in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _stacked(replies: Sequence[range]) -> Tensor:
    """The first reply is the longest."""
    bounds = torch.tensor([(reply[0], reply[-1]) for reply in replies])
    return torch.minimum(bounds[:, :1] + torch.arange(len(replies[0])), bounds[:, 1:])


def _causal_mask(queries: int, keys: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Lets the last query see every key. CUDA's kernels need only the shape."""
    if device.type == "cuda":
        return causal_lower_right(queries, keys)
    return torch.full((queries, keys), -torch.inf, dtype=dtype).triu_(keys - queries + 1)
