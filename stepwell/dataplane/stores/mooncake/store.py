"""A worker's connection to Mooncake.

Mooncake holds the buffers, and the shards hold their names. That makes up for what Mooncake lacks: it ignores a
second write, can't list keys or sizes cheaply, and says that a key exists for seconds after its segment is gone.
"""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from stepwell.configs.operations import MooncakeConfig
from stepwell.dataplane.codec import Bytes, Encoded
from stepwell.dataplane.stores.mooncake import transfers
from stepwell.dataplane.stores.mooncake.buffers import BLOCK_BYTES, BufferPool
from stepwell.dataplane.stores.mooncake.library import BATCH_KEYS, connect, import_mooncake
from stepwell.dataplane.stores.mooncake.transfers import Job
from stepwell.dataplane.stores.packing import ALIGNMENT, by_shard, fill, locate, plan_buffers
from stepwell.dataplane.stores.protocol import Store
from stepwell.dataplane.stores.shard import Buffer, StoreShards

T = TypeVar("T", Buffer, "_Span")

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
    _threads: transfers.TransferThreads

    def __init__(self, shards: StoreShards, settings: MooncakeConfig, master: str, segments: Sequence[Segment]) -> None:
        self.shards, self._settings, self._master, self._segments = shards, settings, master, segments

    def open(self, address: str, previous: Store | None) -> Store:
        if isinstance(previous, MooncakeStore):
            if previous._segments == self._segments:
                return previous
            previous.close()
        self._client = connect(self._settings, self._master, address, segment_bytes=0)
        self._pool, self._threads = BufferPool(self._client), transfers.TransferThreads()
        return self

    def close(self) -> None:
        self._threads.close()
        if self._client and (code := self._client.close()):
            print(f"Mooncake's client did not close cleanly (its error {code})")  # its master may be gone
        self._client = None

    def put(self, parts: Iterable[Mapping[str, Encoded]], *, by_reference: bool = False) -> None:
        deque(self._threads.run(chain.from_iterable(map(self._prepare_writes, parts))), maxlen=0)

    def get(self, keys: Sequence[str]) -> Iterator[tuple[str, Bytes]]:
        spans = (span for _, buffer in locate(self.shards, keys) for span in _spans(buffer))
        for found in self._threads.run(map(self._prepare_read, _batches(spans))):
            yield from found.items()

    def _prepare_writes(self, values: Mapping[str, Encoded]) -> Iterator[Job[None]]:
        per_shard = {
            number: [
                buffer._replace(content=f"{self._segments[number].namespace}{uuid.uuid4().hex}")
                for buffer in plan_buffers(keys, values)
            ]
            for number, keys in by_shard(values, len(self.shards)).items()
        }
        self.shards.call("put", per_shard)  # first, as the shards refuse a second write and one that doesn't fit
        for number, buffers in per_shard.items():
            for batch in _batches(buffers):
                yield self._prepare_write(self._segments[number], batch, values)

    def _prepare_write(self, segment: Segment, buffers: list[Buffer], values: Mapping[str, Encoded]) -> Job[None]:
        """Lays the buffers out in one block of registered memory, and returns the job that sends them."""
        config = import_mooncake().ReplicateConfig()
        config.with_hard_pin = True  # otherwise a full segment evicts values silently
        config.preferred_segment = segment.name
        block, places = self._take_block(buffers)
        contents = {
            buffer.content: fill(buffer, values, block[at : at + buffer.size])
            for buffer, at in zip(buffers, places, strict=True)
        }
        return len(block), partial(transfers.write, self._client, config, contents)

    def _prepare_read(self, spans: list["_Span"]) -> Job[dict[str, Bytes]]:
        """Returns the job that reads the spans into one block of registered memory. The values are views of it."""
        block, places = self._take_block(spans)

        def read() -> dict[str, Bytes]:
            transfers.read(self._client, block, places, [span[:3] for span in spans], next(iter(spans[0].offsets)))
            # Copied, or a few small values would hold on to a whole block.
            content = block.copy() if len(block) < BLOCK_BYTES // 4 else block
            return {
                key: content[at + first - span.start : at + end - span.start]
                for span, at in zip(spans, places, strict=True)
                for key, (first, end) in span.offsets.items()
            }

        return len(block), read

    def _take_block(self, items: Sequence["Buffer | _Span"]) -> tuple[Bytes, list[int]]:
        """A block with room for the items, and each one's place in it."""
        *places, size = accumulate((item.size + -item.size % ALIGNMENT for item in items), initial=0)
        return self._pool.take(size), places


class _Span(NamedTuple):
    name: str
    start: int
    size: int
    offsets: dict[str, tuple[int, int]]


def _spans(buffer: Buffer) -> Iterator[_Span]:
    """The stretches of a buffer that hold its wanted values."""
    run: dict[str, tuple[int, int]] = {}
    start = end = 0
    for key, place in sorted(buffer.offsets.items(), key=itemgetter(1)):
        if run and place[0] - end >= _GAP_BYTES:
            yield _Span(buffer.content, start, end - start, run)
            run = {}
        if not run:
            start = place[0]
        run[key], end = place, place[1]
    yield _Span(buffer.content, start, end - start, run)


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    """As many items at a time as fit one block and one call."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and (total + item.size > BLOCK_BYTES - ALIGNMENT * BATCH_KEYS or len(batch) == BATCH_KEYS):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += item.size
    if batch:
        yield batch
