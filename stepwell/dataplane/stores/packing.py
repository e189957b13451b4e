"""Spreads keys over the shards, and packs each shard's values into buffers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import xxhash

from stepwell.dataplane.codec import Bytes, Encoded
from stepwell.dataplane.stores.shard import Buffer, StoreShards

BUFFER_BYTES = 16 * 2**20
ALIGNMENT = 16


def by_shard(keys: Iterable[str], count: int) -> dict[int, list[str]]:
    if count == 1:
        return {0: every} if (every := list(keys)) else {}
    found: dict[int, list[str]] = {}
    for key in keys:
        found.setdefault(xxhash.xxh3_64_intdigest(key.encode()) % count, []).append(key)
    return found


def locate(shards: StoreShards, keys: Sequence[str]) -> list[tuple[int, Buffer]]:
    """The buffers that hold `keys`, each with its shard's number, in the order in which they are first needed."""
    per_shard = shards.call("get", by_shard(keys, len(shards)))
    found = [(number, buffer) for number, buffers in per_shard.items() for buffer in buffers]
    if len(per_shard) > 1:  # each shard's are in order already
        positions = {key: position for position, key in enumerate(keys)}
        found.sort(key=lambda each: positions[next(iter(each[1].offsets))])
    return found


def plan_buffers(keys: Iterable[str], values: Mapping[str, Encoded]) -> Iterator[Buffer]:
    """Lays the values out in buffers that have no content yet. A value above `BUFFER_BYTES` gets one of its own."""
    offsets: dict[str, tuple[int, int]] = {}
    end = 0
    for key in keys:
        size = values[key].size
        if offsets and end + size > BUFFER_BYTES:
            yield Buffer(None, end, offsets)
            offsets, end = {}, 0
        start = end + -end % ALIGNMENT
        offsets[key] = start, (end := start + size)
    yield Buffer(None, end, offsets)


def fill(buffer: Buffer, values: Mapping[str, Encoded], into: Bytes) -> Bytes:
    for key, (start, end) in buffer.offsets.items():
        values[key].write(into[start:end])
    return into
