"""The simple store: each node's shelf holds the bytes itself.

A large parcel is copied once, into shared memory. The shelf keeps it mapped, and readers map it too.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stepwell.dataplane.codec import Bytes, Encoded
from stepwell.dataplane.stores.parcels import by_shelf, fill, plan_parcels
from stepwell.dataplane.stores.protocol import Store
from stepwell.dataplane.stores.shelf import LocalShelves, Parcel, Shelf, Shelves
from stepwell.errors import DataLost

_SMALL_BYTES = 2**16
"""A smaller parcel travels within the call."""


class SimpleStore:
    def __init__(self, shelves: Shelves) -> None:
        self.shelves = shelves
        self._staging: Bytes = np.empty(0, np.uint8)
        """Used again and again, since new memory costs more than a copy."""

    @classmethod
    def in_this_process(cls) -> "SimpleStore":
        return cls(LocalShelves([Shelf(sys.maxsize)]))

    def open(self, address: str, previous: Store | None) -> Store:
        return self

    def put(self, values: Mapping[str, Encoded], *, lent: bool = False) -> None:
        shares = by_shelf(values, len(self.shelves)).items()
        parcels = {n: [self._pack(parcel, values) for parcel in plan_parcels(keys, values)] for n, keys in shares}
        self.shelves.call("put" if lent else "keep", parcels)

    def get(self, keys: Sequence[str]) -> Iterator[tuple[str, Bytes]]:
        for number, parcels in self.shelves.call("get", by_shelf(keys, len(self.shelves))).items():
            try:
                found = _unpack(parcels)
            except DataLost:  # the writer is gone, and the shelf may have kept the bytes
                wanted = [key for parcel in parcels for key in parcel.places]
                found = _unpack(self.shelves.call("copy", {number: wanted})[number])
            yield from found.items()

    def _pack(self, parcel: Parcel, values: Mapping[str, Encoded]) -> Parcel:
        if parcel.size < _SMALL_BYTES:
            return parcel._replace(content=fill(parcel, values, np.empty(parcel.size, np.uint8)))
        if len(self._staging) < parcel.size:
            self._staging = np.empty(parcel.size, np.uint8)
        return parcel._replace(loan=self.shelves.lend(fill(parcel, values, self._staging[: parcel.size])))


def _unpack(parcels: Sequence[Parcel]) -> dict[str, Bytes]:
    found: dict[str, Bytes] = {}
    for parcel in parcels:
        content = parcel.loan.read() if parcel.loan else parcel.content
        found |= {key: content[start:end] for key, (start, end) in parcel.places.items()}
    return found
