"""Keys and values in pages, and attention that reads them where they lie."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

PAGE = 64
"""Tokens in a page."""


class PagePool:
    """Tensors whose first dimension is the page. They grow as pages are asked for."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._tensors: dict[object, Tensor] = {}
        self._free: list[int] = []
        self._count = self._capacity = self._page_bytes = 0

    @property
    def is_full(self) -> bool:
        return not self._free and (self._count + 1) * self._page_bytes > self._limit_bytes

    def allocate(self) -> int:
        """Goes past the limit if it is full."""
        if self._free:
            return self._free.pop()
        if self._count == self._capacity:
            self._grow()
        self._count += 1
        return self._count - 1

    def free(self, page: int) -> None:
        self._free.append(page)

    def copy(self, source: int, target: int) -> None:
        if source != target:
            for tensor in self._tensors.values():
                tensor[target] = tensor[source]

    def add(self, name: object, like: Tensor, *page_shape: int) -> Tensor:
        """The tensor of that name, which is made if there is none."""
        if name not in self._tensors:
            self._tensors[name] = like.new_empty(self._capacity, *page_shape)
            self._page_bytes += self._tensors[name][0].nbytes
        return self._tensors[name]

    def __getitem__(self, name: object) -> Tensor:
        return self._tensors[name]

    def _grow(self) -> None:
        if not self._tensors:  # a page's size is not known yet, and there is nothing to copy
            self._capacity += 1
            return
        limit = self._limit_bytes // self._page_bytes
        self._capacity = min(2 * self._count, limit) if self._count < limit else self._count * 5 // 4 + 1
        for name in self._tensors:
            old = self._tensors[name]
            self._tensors[name] = old.new_empty(self._capacity, *old.shape[1:])
            self._tensors[name][: len(old)] = old


class Span(NamedTuple):
    """Consecutive positions of one sequence, and all of its pages up to them."""

    pages: Sequence[int]
    positions: range


class _Group(NamedTuple):
    """The tokens that attend to the same number of pages."""

    rows: Tensor
    pages: Tensor
    """As (tokens, pages)."""
    later: Tensor
    """Which places of its last page come after each token, as (tokens, 1, PAGE)."""


class _Bags(NamedTuple):
    indices: Tensor
    offsets: Tensor

    def sum(self, table: Tensor, weights: Tensor) -> Tensor:
        rows = table.view(-1, table.shape[-1])
        return embedding_bag(self.indices, rows, self.offsets, mode="sum", per_sample_weights=weights.reshape(-1))


class PagedAttention:
    """An `Attend` for one forward pass, which also stores the tokens' keys and values.

    Both of attention's products are weighted sums of rows of the pool, which is what `embedding_bag` computes: each sum
    alone and in order, without gathering the rows. A softmax's length depends only on its token's position. So a token
    has the same bits whether it is prefilled or decoded, and whatever else is in the batch.
    """

    def __init__(self, pool: PagePool, spans: Sequence[Span], device: torch.device) -> None:
        self._pool = pool
        tokens = [(span.pages, position) for span in spans for position in span.positions]
        self.positions = torch.tensor([position for _, position in tokens], device=device)
        self.pages = torch.tensor([pages[position // PAGE] for pages, position in tokens], device=device)
        self.places = self.positions % PAGE
        rows_by_count = defaultdict(list)
        for row, (_, position) in enumerate(tokens):
            rows_by_count[position // PAGE + 1].append(row)
        self._groups = [
            _Group(
                index := torch.tensor(rows, device=device),
                torch.tensor([tokens[row][0][:count] for row in rows], dtype=torch.int32, device=device),
                torch.arange(PAGE, device=device) > self.places[index, None, None],
            )
            for count, rows in rows_by_count.items()
        ]
        self._bags: dict[tuple[int, int, int], list[tuple[_Bags, _Bags]]] = {}

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        shape = heads, key_heads, size = query.shape[1], key.shape[1], key.shape[2]
        # Keys are transposed, so that a page's scores are a sum of rows too.
        keys = self._pool.add((layer, "keys"), key, key_heads, size, PAGE)
        values = self._pool.add((layer, "values"), value, key_heads, PAGE, value.shape[2])
        keys[self.pages, :, :, self.places] = key
        values[self.pages, :, self.places] = value
        if shape not in self._bags:
            self._bags[shape] = [_make_bags(group, *shape) for group in self._groups]
        query, output = query * scale, value.new_empty(len(query), heads, value.shape[2])
        for group, (of_keys, of_values) in zip(self._groups, self._bags[shape], strict=True):
            tokens, pages = group.pages.shape
            queries = query.index_select(0, group.rows)[:, :, None].expand(-1, -1, pages, -1)
            scores = of_keys.sum(keys, queries).view(tokens, heads, -1)
            scores[..., -PAGE:].masked_fill_(group.later, -torch.inf)
            output.index_copy_(0, group.rows, of_values.sum(values, scores.softmax(-1)).view(tokens, heads, -1))
        return output


def _make_bags(group: _Group, heads: int, key_heads: int, size: int) -> tuple[_Bags, _Bags]:
    """The rows of keys for each token, head and page, and the rows of values for each token and head."""

    def arange(end: int, step: int = 1) -> Tensor:
        return torch.arange(0, end, step, dtype=torch.int32, device=group.pages.device)

    blocks = (group.pages[:, None] * key_heads + arange(heads)[:, None] // (heads // key_heads))[..., None]
    keys, values = blocks * size + arange(size), blocks * PAGE + arange(PAGE)
    # A later place may hold anything, and zero times NaN is NaN. The page's first token stands in for it.
    values[:, :, -1] -= arange(PAGE) * group.later
    return (
        _Bags(keys.view(-1), arange(keys.numel(), size)),
        _Bags(values.view(-1), arange(values.numel(), PAGE * group.pages.shape[1])),
    )
