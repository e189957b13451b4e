"""Next-token logits for a batch of rows. Each prompt is computed once, however many rows continue it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel

from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.rollout.transformers.runner import ModelRunner


class Decoder(Protocol):
    def prefill(self, prompts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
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

    def __init__(self, runner: ModelRunner, dtype: torch.dtype, max_new_tokens: int) -> None:
        self._runner, self._dtype = runner, dtype
        self._capacity = max_new_tokens - 1
        self._length = 0
        self._caches: dict[object, _KVCache] = {}

    def prefill(self, prompts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        device, lengths = prompts[0].device, [len(prompt) for prompt in prompts]
        tree = TreeAttention([(length, []) for length in lengths], device, self._dtype)

        def attend(layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._heads = key.shape[1]
            padded = [pad_sequence(list(x.split(lengths)), batch_first=True) for x in (key, value)]
            self._caches[layer] = _KVCache(
                *(x.transpose(1, 2).contiguous().flatten(0, 1) for x in padded),
                *(x.new_empty(sum(counts) * self._heads, self._capacity, x.shape[2]) for x in (key, value)),
            )
            return tree(layer, query, key, value, scale)

        hidden = self._runner.hidden_states(torch.cat(list(prompts)), tree.positions, attend)
        ends, self._width = torch.tensor(lengths, device=device), max(counts)
        padding = torch.arange(max(lengths), device=device) >= ends.repeat_interleave(self._heads)[:, None, None]
        self._padding = torch.zeros_like(padding, dtype=self._dtype).masked_fill_(padding, -torch.inf)
        owners, columns = torch.tensor(
            [(i, j) for i, count in enumerate(counts) for j in range(count)], device=device
        ).T
        grid = torch.arange(len(padding) * self._width, device=device).view(len(prompts), self._heads, self._width)
        self._starts = ends[owners]
        self._assign_slots(grid[owners, :, columns].flatten())
        return self._runner.head(hidden[ends.cumsum(0) - 1])[owners]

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


class PlainDecoder:
    """A `Decoder` for any model, with transformers' own KV cache. The prompts must be equally long."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._cache: Cache | None = None

    def prefill(self, prompts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        self._pending = torch.stack(list(prompts))
        logits = self._forward()
        rows = torch.tensor([i for i, count in enumerate(counts) for _ in range(count)], device=logits.device)
        self.keep(rows)
        return logits[rows]

    def keep(self, rows: Tensor) -> None:
        self._pending = self._pending[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)  # type: ignore[arg-type]

    def step(self, tokens: Tensor) -> Tensor:
        self._pending = torch.cat([self._pending, tokens[:, None]], dim=1)
        return self._forward()

    def _forward(self) -> Tensor:
        output = self._model(input_ids=self._pending, cache=self._cache, use_cache=True, logits_to_keep=1)
        # A model without a standard cache reads all its tokens again at every step.
        if isinstance(output.get("cache"), Cache):
            self._cache, self._pending = output.cache, self._pending[:, :0]
        logits: Tensor = output.logits[:, -1]
        return logits
