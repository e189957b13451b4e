"""The only description of a batch that tasks and the driver ever hold."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, Self

Columns = Mapping[str, Sequence[Any]]
"""One group's rows by column. A column with a single row, such as the prompt, holds for every sample."""


def sample_of(columns: Columns, row: int) -> dict[str, Any]:
    return {name: rows[row if len(rows) > 1 else 0] for name, rows in columns.items()}


class SampleKey(NamedTuple):
    """Where a sample is stored: a group's values share a prefix, and hold one row per sample."""

    prefix: str
    row: int


class KVBatchMeta:
    """Keys, column names, sequence lengths and small per-sample tags. Immutable.

    A plain class on purpose: Prefect walks every element of a dataclass or pydantic argument.
    """

    __slots__ = ("columns", "keys", "prompt_lengths", "reply_lengths", "tags")

    keys: tuple[SampleKey, ...]
    columns: Mapping[str, str]
    """Each column's name in the store, which differs for every attempt to write it."""
    prompt_lengths: tuple[int, ...]
    reply_lengths: tuple[int, ...]
    tags: Mapping[str, tuple[Any, ...]]

    def __init__(
        self,
        keys: Iterable[SampleKey],
        columns: Mapping[str, str],
        prompt_lengths: Iterable[int],
        reply_lengths: Iterable[int],
        tags: Mapping[str, Iterable[Any]],
    ) -> None:
        put = super().__setattr__
        put("keys", tuple(keys))
        put("columns", MappingProxyType(dict(columns)))
        put("prompt_lengths", tuple(prompt_lengths))
        put("reply_lengths", tuple(reply_lengths))
        put("tags", MappingProxyType({name: tuple(values) for name, values in tags.items()}))
        per_sample = {"prompt_lengths": self.prompt_lengths, "reply_lengths": self.reply_lengths, **self.tags}
        for name, values in per_sample.items():
            if len(values) != len(self):
                raise ValueError(f"{name} has {len(values)} values for {len(self)} samples")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("KVBatchMeta is immutable")

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        fields = (self.keys, dict(self.columns), self.prompt_lengths, self.reply_lengths, dict(self.tags))
        return type(self), fields

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"KVBatchMeta({len(self)} samples, columns={list(self.columns)}, tags={list(self.tags)})"

    def subset(self, indices: Iterable[int]) -> "KVBatchMeta":
        chosen = list(indices)
        return KVBatchMeta(
            (self.keys[i] for i in chosen),
            self.columns,
            (self.prompt_lengths[i] for i in chosen),
            (self.reply_lengths[i] for i in chosen),
            {name: [values[i] for i in chosen] for name, values in self.tags.items()},
        )

    @staticmethod
    def concat(parts: Sequence["KVBatchMeta"]) -> "KVBatchMeta":
        first = parts[0]
        if any(part.columns != first.columns or part.tags.keys() != first.tags.keys() for part in parts):
            raise ValueError("only batches with the same columns and tags can be joined")
        return KVBatchMeta(
            chain.from_iterable(part.keys for part in parts),
            first.columns,
            chain.from_iterable(part.prompt_lengths for part in parts),
            chain.from_iterable(part.reply_lengths for part in parts),
            {name: chain.from_iterable([part.tags[name] for part in parts]) for name in first.tags},
        )

    def with_tags(self, tags: Mapping[str, Iterable[Any]]) -> "KVBatchMeta":
        merged = {**self.tags, **tags}
        return KVBatchMeta(self.keys, self.columns, self.prompt_lengths, self.reply_lengths, merged)

    def with_column(self, name: str, stored_as: str) -> "KVBatchMeta":
        columns = {**self.columns, name: stored_as}
        return KVBatchMeta(self.keys, columns, self.prompt_lengths, self.reply_lengths, self.tags)
