"""One node's part of a store: which keys it has, where they lie, and how full it is. Both stores keep one."""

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
    """Something small that stands for bytes in shared memory, for as long as their owner lives."""

    def read(self) -> Bytes:
        """The result stays valid without the owner. Raises `DataLost` if that is already gone."""


class Buffer(NamedTuple):
    """Values that lie side by side, since many small transfers are far slower than a few large ones."""

    content: Any
    """Their bytes, or their name in Mooncake. None if there is only a reference."""
    size: int
    places: dict[str, tuple[int, int]]
    """Each key's first byte and end."""
    ref: SharedRef | None = None


@dataclass(frozen=True)
class SweepResult:
    keys: int
    outstanding_bytes: int
    """What was held just before."""
    peak_bytes: int
    """The most that was held since it was last emptied."""
    freed: list[Any]
    """The contents of the buffers that have no key left."""


class StoreShard:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._bytes, self._peak_bytes = capacity, 0, 0
        self.buffers: dict[int, Buffer] = {}
        self._numbers: dict[str, int] = {}
        self._counter = itertools.count()

    def put(self, buffers: Sequence[Buffer]) -> None:
        """Takes all or none."""
        if taken := [key for buffer in buffers for key in buffer.places if key in self._numbers]:
            raise AlreadyWritten(f"{taken[0]} is already written")
        size = sum(buffer.size for buffer in buffers)
        if self._bytes + size > self._capacity:
            raise StoreFull(
                f"the store is full: a node holds {self._bytes / 2**30:.3g} of its {self._capacity / 2**30:.3g} GiB, "
                f"and {size / 2**30:.3g} more don't fit. Nothing was dropped. Raise data_plane.capacity_gib."
            )
        for buffer in buffers:
            self.buffers[number := next(self._counter)] = buffer
            self._numbers |= dict.fromkeys(buffer.places, number)
        self._bytes += size
        self._peak_bytes = max(self._peak_bytes, self._bytes)

    def keep(self, buffers: Sequence[Buffer]) -> None:
        """As `put`, but the bytes outlive their owner."""
        self.put([buffer._replace(content=buffer.ref.read()) if buffer.ref else buffer for buffer in buffers])

    def get(self, keys: Sequence[str], *, with_refs: bool = True) -> list[Buffer]:
        """With only the named keys. A buffer's reference serves if they fill most of it, and else just their bytes."""
        if missing := [key for key in keys if key not in self._numbers]:
            raise DataLost(f"the store has no value for {missing[0]}")
        wanted: dict[int, dict[str, tuple[int, int]]] = {}
        for key in keys:
            number = self._numbers[key]
            wanted.setdefault(number, {})[key] = self.buffers[number].places[key]
        found = []
        for number, places in wanted.items():
            content, size, every, ref = self.buffers[number]
            if not isinstance(content, np.ndarray):
                found.append(Buffer(content, size, places, ref))
            elif ref and with_refs and 2 * sum(end - start for start, end in places.values()) > size:
                found.append(Buffer(None, size, places, ref))
            elif len(places) == len(every):
                found.append(Buffer(content, size, places))
            else:
                found += [Buffer(content[a:b], b - a, {key: (0, b - a)}) for key, (a, b) in places.items()]
        return found

    def copy(self, keys: Sequence[str]) -> list[Buffer]:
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
        """On the numbered shards, side by side. Raises a shard's own error, or `DataLost` if one is gone."""

    def share(self, content: Bytes) -> SharedRef:
        """Of a copy."""


class LocalShards(list[Any]):
    """StoreShards in this process, for work that needs no cluster."""

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        return {number: getattr(self[number], method)(argument) for number, argument in arguments.items()}

    def share(self, content: Bytes) -> SharedRef:
        return _LocalRef(content.copy())


class _LocalRef(NamedTuple):
    content: Bytes

    def read(self) -> Bytes:
        return self.content
