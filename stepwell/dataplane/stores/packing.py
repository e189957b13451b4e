"""Spreads keys over the shards, and packs each shard's values into buffers."""

from collections.abc import Iterable, Iterator, Mapping

import xxhash

from stepwell.dataplane.codec import Bytes, Encoded
from stepwell.dataplane.stores.shard import Buffer

BUFFER_BYTES = 16 * 2**20
ALIGNMENT = 16


def by_shard(keys: Iterable[str], count: int) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for key in keys:
        found.setdefault(xxhash.xxh3_64_intdigest(key.encode()) % count, []).append(key)
    return found


def plan_buffers(keys: Iterable[str], values: Mapping[str, Encoded]) -> Iterator[Buffer]:
    """Lays the values out in buffers that have no content yet. A value above `BUFFER_BYTES` gets one of its own."""
    offsets: dict[str, tuple[int, int]] = {}
    end = 0
    for key in keys:
        if offsets and end + values[key].size > BUFFER_BYTES:
            yield Buffer(None, end, offsets)
            offsets, end = {}, 0
        start = end + -end % ALIGNMENT
        offsets[key] = start, (end := start + values[key].size)
    yield Buffer(None, end, offsets)


def fill(buffer: Buffer, values: Mapping[str, Encoded], into: Bytes) -> Bytes:
    for key, (start, end) in buffer.offsets.items():
        values[key].write(into[start:end])
    return into
