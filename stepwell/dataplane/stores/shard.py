"""One node's shard of a store: its keys, the buffer that holds each, and how full it is. Both stores use it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepwell.dataplane.codec import Bytes
from stepwell.errors import DataLost, RunFailed


class StoreFull(RunFailed):
    pass


class AlreadyWritten(RunFailed):
    pass


class SharedRef(Protocol):
    """A handle to bytes in shared memory, such as Ray's `ObjectRef`. It is valid while the writer's process lives."""

    def read(self) -> Bytes:
        """Maps the bytes, which then outlive the writer. Raises `DataLost` if the writer is already gone."""


class Buffer(NamedTuple):
    """Several values packed together, since many small transfers are far slower than a few large ones."""

    content: Any
    """The bytes, or the buffer's key in Mooncake. None if there is only `ref`."""
    size: int
    offsets: dict[str, tuple[int, int]]
    """The start and end offset of each key's value."""
    ref: SharedRef | None = None


@dataclass(frozen=True)
class SweepResult:
    keys: int
    outstanding_bytes: int
    """The bytes that the shard held just before the sweep."""
    peak_bytes: int
    """The most bytes that the shard has held since it was last emptied."""
    freed: list[Any]
    """The contents of the buffers that have no key left."""


class StoreShard:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._bytes, self._peak_bytes = capacity, 0, 0
        self.buffers: dict[int, Buffer] = {}
        self._numbers: dict[str, int] = {}
        self._counter = itertools.count()

    def put(self, buffers: Sequence[Buffer]) -> None:
        """Stores all of the buffers, or none."""
        if taken := [key for buffer in buffers for key in buffer.offsets if key in self._numbers]:
            raise AlreadyWritten(f"{taken[0]} is already written")
        size = sum(buffer.size for buffer in buffers)
        if self._bytes + size > self._capacity:
            raise StoreFull(
                f"the store is full: a node holds {self._bytes / 2**30:.3g} of its {self._capacity / 2**30:.3g} GiB, "
                f"and {size / 2**30:.3g} more don't fit. Nothing was dropped. Raise data_plane.capacity_gib."
            )
        for buffer in buffers:
            self.buffers[number := next(self._counter)] = buffer
            self._numbers |= dict.fromkeys(buffer.offsets, number)
        self._bytes += size
        self._peak_bytes = max(self._peak_bytes, self._bytes)

    def keep(self, buffers: Sequence[Buffer]) -> None:
        """As `put`, but maps each `ref` here, so that the bytes outlive their writer."""
        self.put([buffer._replace(content=buffer.ref.read()) if buffer.ref else buffer for buffer in buffers])

    def get(self, keys: Sequence[str], *, with_refs: bool = True) -> list[Buffer]:
        """Buffers that list only `keys`: by `ref` if those fill most of the buffer, and otherwise as bytes."""
        if missing := [key for key in keys if key not in self._numbers]:
            raise DataLost(f"the store has no value for {missing[0]}")
        wanted: dict[int, dict[str, tuple[int, int]]] = {}
        for key in keys:
            number = self._numbers[key]
            wanted.setdefault(number, {})[key] = self.buffers[number].offsets[key]
        found = []
        for number, offsets in wanted.items():
            content, size, every, ref = self.buffers[number]
            if not isinstance(content, np.ndarray):
                found.append(Buffer(content, size, offsets, ref))
            elif ref and with_refs and 2 * sum(end - start for start, end in offsets.values()) > size:
                found.append(Buffer(None, size, offsets, ref))
            elif len(offsets) == len(every):
                found.append(Buffer(content, size, offsets))
            else:
                found += [Buffer(content[a:b], b - a, {key: (0, b - a)}) for key, (a, b) in offsets.items()]
        return found

    def copy(self, keys: Sequence[str]) -> list[Buffer]:
        """As `get`, but without references, for when their writer is gone."""
        return self.get(keys, with_refs=False)

    def sweep(self, prefix: str) -> SweepResult:
        """Drops every key that starts with `prefix`."""
        keys, held, peak = [key for key in self._numbers if key.startswith(prefix)], self._bytes, self._peak_bytes
        for key in keys:
            del self._numbers[key]
        in_use = set(self._numbers.values())
        freed = [self.buffers.pop(number) for number in list(self.buffers) if number not in in_use]
        self._bytes -= sum(buffer.size for buffer in freed)
        self._peak_bytes = peak if prefix else 0
        return SweepResult(len(keys), held, peak, [buffer.content for buffer in freed])


class StoreShards(Protocol):
    """A way to reach every node's shard."""

    def __len__(self) -> int: ...

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Calls the numbered shards in parallel. Raises a shard's own error, or `DataLost` if one is gone."""

    def share(self, content: Bytes) -> SharedRef:
        """Copies `content` into shared memory. The caller may then overwrite it."""


class LocalShards(list[Any]):
    """A `StoreShards` in this process, for work that needs no cluster."""

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        return {number: getattr(self[number], method)(argument) for number, argument in arguments.items()}

    def share(self, content: Bytes) -> SharedRef:
        return _LocalRef(content.copy())


class _LocalRef(NamedTuple):
    content: Bytes

    def read(self) -> Bytes:
        return self.content
