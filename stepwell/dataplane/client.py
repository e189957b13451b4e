"""Reads and writes a batch's columns. The producer writes and the consumer reads: one hop."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stepwell.dataplane.codec import Bytes, Encoded, check_size, decode
from stepwell.dataplane.meta import Columns, KVBatchMeta, sample_of
from stepwell.dataplane.stores.protocol import Store


class DataPlaneClient:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._traffic: Counter[str] = Counter()

    def put(self, values: Mapping[str, Sequence[Any]], *, by_reference: bool = False) -> None:
        """Writes each list of rows under its key."""
        self.put_parts([values], by_reference=by_reference)

    def put_parts(self, parts: Iterable[Mapping[str, Sequence[Any]]], *, by_reference: bool = False) -> None:
        """As `put` for each part, but one may still travel while the caller makes the next, which is not counted."""
        started = time.perf_counter()
        sizes: list[int] = []

        def encode() -> Iterator[dict[str, Encoded]]:
            nonlocal started
            paused = time.perf_counter()
            for values in parts:
                started += time.perf_counter() - paused
                encoded = {key: check_size(Encoded(rows), key) for key, rows in values.items()}
                sizes.extend([value.size for value in encoded.values()])
                yield encoded
                paused = time.perf_counter()

        self._store.put(encode(), by_reference=by_reference)
        self._count("put", started, sizes)

    def get(self, keys: Sequence[str]) -> list[list[Any]]:
        started = time.perf_counter()
        decoded, sizes = {}, []
        for key, value in self._store.get(keys):
            decoded[key] = decode(value, key)
            sizes.append(len(value))
        self._count("get", started, sizes)
        return [decoded[key] for key in keys]

    def stream(self, keys: Sequence[str]) -> Iterator[list[Any]]:
        """As `get`, for distinct keys, but holds only a few values at a time. The caller's time is not counted."""
        values, arrived = self._store.get(keys), dict[str, Bytes]()
        for key in keys:
            started = time.perf_counter()
            while key not in arrived:
                arrived.update([next(values)])
            value = arrived.pop(key)
            rows = decode(value, key)
            self._count("get", started, [len(value)])
            yield rows

    def write_groups(self, groups: Mapping[str, Columns]) -> None:
        """Writes one value per group and column, under the group's prefix."""
        # Column by column: values that are written side by side lie side by side, and reads are by column.
        names = dict.fromkeys(name for columns in groups.values() for name in columns)
        self.put({f"{at}/{name}": each[name] for name in names for at, each in groups.items() if name in each})

    def read_groups(self, meta: KVBatchMeta, columns: Sequence[str]) -> dict[str, dict[str, list[Any]]]:
        """The named columns of every group that `meta` has a sample of, as they were written."""
        if unknown := [name for name in columns if name not in meta.columns]:
            raise KeyError(f"the batch has no column {unknown[0]}; it has {', '.join(meta.columns)}")
        prefixes = list(dict.fromkeys(key.prefix for key in meta.keys))
        values = iter(self.get([f"{at}/{meta.columns[name]}" for at in prefixes for name in columns]))
        return {at: {name: next(values) for name in columns} for at in prefixes}

    def read(self, meta: KVBatchMeta, columns: Sequence[str]) -> list[dict[str, Any]]:
        """The named columns, per sample."""
        groups = self.read_groups(meta, columns)
        return [sample_of(groups[prefix], row) for prefix, row in meta.keys]

    def write_column(self, meta: KVBatchMeta, stored_as: str, rows: Sequence[Any]) -> None:
        """Writes one more row for each sample. `meta` must hold whole groups, in order."""
        groups: dict[str, list[Any]] = {}
        for key, row in zip(meta.keys, rows, strict=True):
            if key.row != len(group := groups.setdefault(key.prefix, [])):
                raise ValueError(f"a column can only be added to whole groups, and {key.prefix} is not")
            group.append(row)
        self.write_groups({at: {stored_as: group} for at, group in groups.items()})

    def take_traffic(self) -> dict[str, float]:
        """The bytes, keys and seconds moved since the last call, in all and per operation."""
        traffic, self._traffic = self._traffic, Counter()
        return dict(traffic)

    def _count(self, operation: str, started: float, sizes: list[int]) -> None:
        moved = {"bytes": sum(sizes), "keys": len(sizes), "seconds": time.perf_counter() - started}
        self._traffic.update(moved | {f"{operation}/{name}": value for name, value in moved.items()})
