"""Next-token logits for a batch of rows. Each prompt is computed once, however many rows continue it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.rollout.transformers.prompts import Prompt, prefill_passes, shared_length
from stepwell.workers.rollout.transformers.runner import ModelRunner


class Decoder(Protocol):
    def prefill(self, prompts: Sequence[Prompt], counts: Sequence[int]) -> Tensor:
        """Starts `counts[i]` rows on prompt `i`, and returns each row's logits."""

    def keep(self, rows: Tensor) -> None:
        """Goes on with only these rows, in this order. It is cheapest when few of them move."""

    def step(self, tokens: Tensor) -> Tensor:
        """Appends a token to each row, and returns each row's logits."""


class _KVCache(NamedTuple):
    """One layer's KV cache. Each tensor is (prompts or rows, times key heads; tokens; head size)."""

    prompt_keys: Tensor
    prompt_values: Tensor
    keys: Tensor
    values: Tensor


class SharedPrefixDecoder:
    """A `Decoder` for models that take packed rows. A prompt's keys and values are stored once and read once a step.

    A line is one key head of one row. To attend to their prompts, lines are gathered into a (prompts, key heads, width)
    grid, in which each keeps its slot to the end.
    """

    def __init__(self, runner: ModelRunner, device: torch.device, dtype: torch.dtype, max_new_tokens: int) -> None:
        self._runner, self._device, self._dtype = runner, device, dtype
        self._capacity = max_new_tokens - 1
        self._length = 0
        self._caches: dict[object, _KVCache] = {}

    def prefill(self, prompts: Sequence[Prompt], counts: Sequence[int]) -> Tensor:
        device, lengths = self._device, [len(prompt.ids) for prompt in prompts]
        hidden = torch.cat([self._prefill(prompts, run, sum(counts)) for run in prefill_passes(prompts)])
        ends, self._width = torch.tensor(lengths, device=device), max(counts)
        padding = torch.arange(max(lengths), device=device) >= ends.repeat_interleave(self._heads)[:, None, None]
        self._padding = torch.zeros_like(padding, dtype=self._dtype).masked_fill_(padding, -torch.inf)
        owners, columns = torch.tensor(
            [(i, j) for i, count in enumerate(counts) for j in range(count)], device=device
        ).T
        grid = torch.arange(len(padding) * self._width, device=device).view(len(prompts), self._heads, self._width)
        self._starts = torch.tensor([prompt.next_position for prompt in prompts], device=device)[owners]
        self._assign_slots(grid[owners, :, columns].flatten())
        return self._runner.head(hidden)[owners]

    def keep(self, rows: Tensor) -> None:
        self._starts = self._starts[rows]
        lines = (rows[:, None] * self._heads + torch.arange(self._heads, device=rows.device)).flatten()
        self._assign_slots(self._slots[lines])
        moved = (lines != torch.arange(len(lines), device=rows.device)).nonzero()[:, 0]
        origins = lines[moved]
        for cache in self._caches.values():
            for each in (cache.keys, cache.values):
                each[moved, : self._length] = each[origins, : self._length]

    def step(self, tokens: Tensor) -> Tensor:
        positions = self._starts + self._length
        self._length += 1
        return self._runner.head(self._runner.hidden_states(tokens, positions, self._attend))

    def _prefill(self, prompts: Sequence[Prompt], run: slice, rows: int) -> Tensor:
        """Stores the keys and values of `prompts[run]`, and returns the hidden state of each one's last token."""
        lengths, longest = [len(prompt.ids) for prompt in prompts[run]], max(len(prompt.ids) for prompt in prompts)
        shared = shared_length(prompts[run])
        own = [length - shared for length in lengths]
        tree = TreeAttention([(shared, own)] if shared else [(each, []) for each in own], self._device, self._dtype)
        ends = torch.tensor(own, device=self._device).cumsum(0) + shared
        # Where each prompt's tokens are in the row. Padding repeats the last one.
        places = torch.arange(max(lengths), device=self._device)
        sizes = torch.tensor(lengths, device=self._device)[:, None]
        places = torch.where(places < shared, places, places.minimum(sizes - 1) + ends[:, None] - sizes).flatten()

        def attend(layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._heads = heads = key.shape[1]
            if layer not in self._caches:
                self._caches[layer] = _KVCache(
                    *(x.new_zeros(len(prompts) * heads, longest, x.shape[2]) for x in (key, value)),
                    *(x.new_empty(rows * heads, self._capacity, x.shape[2]) for x in (key, value)),
                )
            for stored, new in zip(self._caches[layer][:2], (key, value), strict=True):
                padded = new.index_select(0, places).unflatten(0, (len(lengths), -1)).transpose(1, 2)
                stored.view(len(prompts), heads, longest, -1)[run, :, : max(lengths)].copy_(padded)
            return tree(layer, query, key, value, scale)

        parts = [(prompt, shared if index else 0) for index, prompt in enumerate(prompts[run])]
        ids = torch.cat([prompt.ids[start:] for prompt, start in parts]).to(self._device)
        positions = torch.cat([prompt.positions[..., start:] for prompt, start in parts], -1).to(self._device)
        features = [each for prompt in prompts[run] for each in prompt.features]
        return self._runner.hidden_states(ids, positions, attend, features)[ends - 1]

    def _assign_slots(self, slots: Tensor) -> None:
        """`slots` has each line's index in the grid. An empty slot repeats the first line."""
        self._slots = slots
        self._line_in_slot = slots.new_zeros(len(self._padding) * self._width)
        self._line_in_slot[slots] = torch.arange(len(slots), device=slots.device)

    def _attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache, lines, length = self._caches[layer], len(self._slots), self._length
        keys, values = cache.keys[:lines, :length], cache.values[:lines, :length]
        keys[:, -1].view_as(key).copy_(key)
        values[:, -1].view_as(value).copy_(value)
        queries = query.reshape(lines, -1, query.shape[2])
        on_prompt = self._to_rows(self._padding.baddbmm(self._to_grid(queries), cache.prompt_keys.mT, alpha=scale))
        on_reply = queries.new_empty(*queries.shape[:2], length).baddbmm_(queries, keys.mT, beta=0, alpha=scale)
        weights = torch.cat([on_prompt, on_reply], dim=-1).softmax(-1)
        of_prompt, of_reply = weights.split_with_sizes([on_prompt.shape[2], length], -1)
        from_prompt = self._to_rows(self._to_grid(of_prompt).bmm(cache.prompt_values))
        return from_prompt.baddbmm_(of_reply, values).view(len(query), query.shape[1], -1)

    def _to_grid(self, rows: Tensor) -> Tensor:
        """(rows * key heads, queries per key head, n) to (prompts * key heads, width * queries, n)."""
        return rows.index_select(0, self._line_in_slot).view(len(self._padding), -1, rows.shape[2])

    def _to_rows(self, grid: Tensor) -> Tensor:
        return grid.view(len(self._line_in_slot), -1, grid.shape[2]).index_select(0, self._slots)
