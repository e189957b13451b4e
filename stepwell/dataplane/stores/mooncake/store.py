"""A worker's connection to Mooncake.

Mooncake holds the buffers, and the shards hold their names. That makes up for what Mooncake lacks: it ignores a
second write, can't list keys or sizes cheaply, and says that a key exists for seconds after its segment is gone.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from stepwell.configs.operations import MooncakeConfig
from stepwell.dataplane.codec import Bytes, Encoded
from stepwell.dataplane.stores.mooncake.buffers import BLOCK_BYTES, BufferPool
from stepwell.dataplane.stores.mooncake.library import BATCH_KEYS, check, connect, import_mooncake
from stepwell.dataplane.stores.packing import ALIGNMENT, by_shard, fill, plan_buffers
from stepwell.dataplane.stores.protocol import Store
from stepwell.dataplane.stores.shard import Buffer, StoreShards
from stepwell.errors import DataLost

T = TypeVar("T")

_GAP_BYTES = 2**16
"""Two wanted values with less than this between them are read as one."""


class Segment(NamedTuple):
    """The memory that one node contributes to Mooncake."""

    name: str
    namespace: str
    """The prefix of the Mooncake keys of this segment's buffers. It is unique, on a shared master too."""


class MooncakeStore:
    _client: Any
    _pool: BufferPool

    def __init__(self, shards: StoreShards, settings: MooncakeConfig, master: str, segments: Sequence[Segment]) -> None:
        self.shards, self._settings, self._master, self._segments = shards, settings, master, segments

    def open(self, address: str, previous: Store | None) -> Store:
        if isinstance(previous, MooncakeStore):
            if previous._segments == self._segments:
                return previous
            previous.close()
        self._client = connect(self._settings, self._master, address, segment_bytes=0)
        self._pool = BufferPool(self._client)
        return self

    def close(self) -> None:
        if self._client and (code := self._client.close()):
            print(f"Mooncake's client did not close cleanly (its error {code})")  # its master may be gone
        self._client = None

    def put(self, values: Mapping[str, Encoded], *, by_reference: bool = False) -> None:
        per_shard = {
            number: [
                buffer._replace(content=f"{self._segments[number].namespace}{uuid.uuid4().hex}")
                for buffer in plan_buffers(keys, values)
            ]
            for number, keys in by_shard(values, len(self.shards)).items()
        }
        self.shards.call("put", per_shard)  # first, as the shards refuse a second write and one that doesn't fit
        for number, buffers in per_shard.items():
            config = import_mooncake().ReplicateConfig()
            config.with_hard_pin = True  # otherwise a full segment evicts values silently
            config.preferred_segment = self._segments[number].name
            for batch in _batches(buffers, [buffer.size for buffer in buffers]):
                self._write(batch, values, config)

    def get(self, keys: Sequence[str]) -> Iterator[tuple[str, Bytes]]:
        per_shard = self.shards.call("get", by_shard(keys, len(self.shards))).values()
        spans = [span for buffers in per_shard for buffer in buffers for span in _spans(buffer)]
        for batch in _batches(spans, [span.size for span in spans]):
            yield from self._read(batch).items()

    def _write(self, buffers: list[Buffer], values: Mapping[str, Encoded], config: Any) -> None:
        sizes = [buffer.size for buffer in buffers]
        block, starts = self._pool.take(sum(sizes)), accumulate(sizes, initial=0)
        pointers = [fill(buffer, values, block[at:]).ctypes.data for buffer, at in zip(buffers, starts, strict=False)]
        check(self._client.batch_put_from([buffer.content for buffer in buffers], pointers, sizes, config), "write")

    def _read(self, spans: list["_Span"]) -> dict[str, Bytes]:
        """Reads the spans into one block of registered memory. The values are views of it."""
        *starts, size = accumulate((span.size + -span.size % ALIGNMENT for span in spans), initial=0)
        names, sizes = [span.name for span in spans], [span.size for span in spans]
        block = self._pool.take(size)
        if all(span.is_whole for span in spans):
            counts = self._client.batch_get_into(names, [block.ctypes.data + start for start in starts], sizes)
        else:
            ranges = [[[n] for n in numbers] for numbers in (starts, [span.start for span in spans], sizes)]
            (answers,) = self._client.get_into_ranges([block.ctypes.data], [names], *([each] for each in ranges))
            counts = [count for answer in answers for count in answer]
        check(counts, f"read {next(iter(spans[0].offsets))}")
        if counts != sizes:
            raise DataLost(f"Mooncake gave {sum(counts)} bytes for {sum(sizes)}")
        if size < BLOCK_BYTES // 8:  # or a few small values would hold on to a whole block
            block = block.copy()
        return {
            key: block[at + first - span.start : at + end - span.start]
            for span, at in zip(spans, starts, strict=True)
            for key, (first, end) in span.offsets.items()
        }


class _Span(NamedTuple):
    name: str
    start: int
    size: int
    is_whole: bool
    offsets: dict[str, tuple[int, int]]


def _spans(buffer: Buffer) -> Iterator[_Span]:
    """The stretches of a buffer that hold its wanted values."""
    runs: list[dict[str, tuple[int, int]]] = []
    end = -_GAP_BYTES
    for key, place in sorted(buffer.offsets.items(), key=lambda item: item[1]):
        if place[0] - end >= _GAP_BYTES:
            runs.append({})
        runs[-1][key], end = place, place[1]
    for run in runs:
        start, end = min(run.values())[0], max(run.values())[1]
        yield _Span(buffer.content, start, end - start, end - start == buffer.size, run)


def _batches(items: Sequence[T], sizes: Sequence[int]) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item, size in zip(items, sizes, strict=True):
        if batch and (total + size > BLOCK_BYTES - ALIGNMENT * BATCH_KEYS or len(batch) == BATCH_KEYS):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
