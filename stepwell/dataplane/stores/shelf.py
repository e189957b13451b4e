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


class Loan(Protocol):
    """Something small that stands for bytes in shared memory, for as long as their lender lives."""

    def read(self) -> Bytes:
        """The result stays valid without the lender. Raises `DataLost` if that is already gone."""


class Parcel(NamedTuple):
    """Values that lie side by side, since many small transfers are far slower than a few large ones."""

    content: Any
    """Their bytes, or their name in Mooncake. None if there is only a loan."""
    size: int
    places: dict[str, tuple[int, int]]
    """Each key's first byte and end."""
    loan: Loan | None = None


@dataclass(frozen=True)
class Swept:
    keys: int
    outstanding_bytes: int
    """What was held just before."""
    peak_bytes: int
    """The most that was held since it was last emptied."""
    freed: list[Any]
    """The contents of the parcels that have no key left."""


class Shelf:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._bytes, self._peak_bytes = capacity, 0, 0
        self.parcels: dict[int, Parcel] = {}
        self._numbers: dict[str, int] = {}
        self._counter = itertools.count()

    def put(self, parcels: Sequence[Parcel]) -> None:
        """Takes all or none."""
        if taken := [key for parcel in parcels for key in parcel.places if key in self._numbers]:
            raise AlreadyWritten(f"{taken[0]} is already written")
        size = sum(parcel.size for parcel in parcels)
        if self._bytes + size > self._capacity:
            raise StoreFull(
                f"the store is full: a node holds {self._bytes / 2**30:.3g} of its {self._capacity / 2**30:.3g} GiB, "
                f"and {size / 2**30:.3g} more don't fit. Nothing was dropped. Raise data_plane.capacity_gib."
            )
        for parcel in parcels:
            self.parcels[number := next(self._counter)] = parcel
            self._numbers |= dict.fromkeys(parcel.places, number)
        self._bytes += size
        self._peak_bytes = max(self._peak_bytes, self._bytes)

    def keep(self, parcels: Sequence[Parcel]) -> None:
        """As `put`, but the bytes outlive their lender."""
        self.put([parcel._replace(content=parcel.loan.read()) if parcel.loan else parcel for parcel in parcels])

    def get(self, keys: Sequence[str], *, with_loans: bool = True) -> list[Parcel]:
        """With only the named keys. A parcel's loan serves if they fill most of it, and else just their bytes."""
        if missing := [key for key in keys if key not in self._numbers]:
            raise DataLost(f"the store has no value for {missing[0]}")
        wanted: dict[int, dict[str, tuple[int, int]]] = {}
        for key in keys:
            number = self._numbers[key]
            wanted.setdefault(number, {})[key] = self.parcels[number].places[key]
        found = []
        for number, places in wanted.items():
            content, size, every, loan = self.parcels[number]
            if not isinstance(content, np.ndarray):
                found.append(Parcel(content, size, places, loan))
            elif loan and with_loans and 2 * sum(end - start for start, end in places.values()) > size:
                found.append(Parcel(None, size, places, loan))
            elif len(places) == len(every):
                found.append(Parcel(content, size, places))
            else:
                found += [Parcel(content[a:b], b - a, {key: (0, b - a)}) for key, (a, b) in places.items()]
        return found

    def copy(self, keys: Sequence[str]) -> list[Parcel]:
        return self.get(keys, with_loans=False)

    def sweep(self, prefix: str) -> Swept:
        """Drops every key that starts with `prefix`."""
        keys, held, peak = [key for key in self._numbers if key.startswith(prefix)], self._bytes, self._peak_bytes
        for key in keys:
            del self._numbers[key]
        in_use = set(self._numbers.values())
        freed = [self.parcels.pop(number) for number in list(self.parcels) if number not in in_use]
        self._bytes -= sum(parcel.size for parcel in freed)
        self._peak_bytes = peak if prefix else 0
        return Swept(len(keys), held, peak, [parcel.content for parcel in freed])


class Shelves(Protocol):
    """A way to reach every node's shelf."""

    def __len__(self) -> int: ...

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """On the numbered shelves, side by side. Raises a shelf's own error, or `DataLost` if one is gone."""

    def lend(self, content: Bytes) -> Loan:
        """Of a copy."""


class LocalShelves(list[Any]):
    """Shelves in this process, for work that needs no cluster."""

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        return {number: getattr(self[number], method)(argument) for number, argument in arguments.items()}

    def lend(self, content: Bytes) -> Loan:
        return _LocalLoan(content.copy())


class _LocalLoan(NamedTuple):
    content: Bytes

    def read(self) -> Bytes:
        return self.content
