"""Spreads keys over the shelves, and packs each shelf's values into parcels."""

from collections.abc import Iterable, Iterator, Mapping

import xxhash

from stepwell.dataplane.codec import Bytes, Encoded
from stepwell.dataplane.stores.shelf import Parcel

PARCEL_BYTES = 16 * 2**20
ALIGNMENT = 16


def by_shelf(keys: Iterable[str], count: int) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for key in keys:
        found.setdefault(xxhash.xxh3_64_intdigest(key.encode()) % count, []).append(key)
    return found


def plan_parcels(keys: Iterable[str], values: Mapping[str, Encoded]) -> Iterator[Parcel]:
    """Without content. A value larger than a parcel gets one of its own."""
    places: dict[str, tuple[int, int]] = {}
    end = 0
    for key in keys:
        if places and end + values[key].size > PARCEL_BYTES:
            yield Parcel(None, end, places)
            places, end = {}, 0
        start = end + -end % ALIGNMENT
        places[key] = start, (end := start + values[key].size)
    yield Parcel(None, end, places)


def fill(parcel: Parcel, values: Mapping[str, Encoded], into: Bytes) -> Bytes:
    for key, (start, end) in parcel.places.items():
        values[key].write(into[start:end])
    return into
