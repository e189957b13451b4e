"""The simple store: each node's shard holds the bytes itself.

A large buffer is copied once, into shared memory. The shard keeps it mapped, and readers map it too.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from stepwell.dataplane.codec import Bytes, Encoded
from stepwell.dataplane.stores.packing import by_shard, fill, locate, plan_buffers
from stepwell.dataplane.stores.protocol import Store
from stepwell.dataplane.stores.shard import Buffer, LocalShards, StoreShard, StoreShards
from stepwell.errors import DataLost

_SMALL_BYTES = 2**16
"""A buffer below this size is sent inline with the call, not through shared memory."""


class SimpleStore:
    def __init__(self, shards: StoreShards) -> None:
        self.shards = shards
        self._staging: Bytes = np.empty(0, np.uint8)
        """Reused for every write, since new memory costs more than a copy."""

    @classmethod
    def in_this_process(cls) -> "SimpleStore":
        return cls(LocalShards([StoreShard(sys.maxsize)]))

    def open(self, address: str, previous: Store | None) -> Store:
        return self

    def put(self, parts: Iterable[Mapping[str, Encoded]], *, by_reference: bool = False) -> None:
        for values in parts:
            per_shard = by_shard(values, len(self.shards)).items()
            buffers = {n: [self._pack(each, values) for each in plan_buffers(keys, values)] for n, keys in per_shard}
            self.shards.call("put" if by_reference else "keep", buffers)

    def get(self, keys: Sequence[str]) -> Iterator[tuple[str, Bytes]]:
        for number, buffer in locate(self.shards, keys):
            try:
                found = _unpack([buffer])
            except DataLost:  # the writer is gone, and the shard may have kept the bytes
                found = _unpack(self.shards.call("copy", {number: list(buffer.offsets)})[number])
            yield from found.items()

    def _pack(self, buffer: Buffer, values: Mapping[str, Encoded]) -> Buffer:
        if buffer.size < _SMALL_BYTES:
            return buffer._replace(content=fill(buffer, values, np.empty(buffer.size, np.uint8)))
        if len(self._staging) < buffer.size:
            self._staging = np.empty(buffer.size, np.uint8)
        return buffer._replace(ref=self.shards.share(fill(buffer, values, self._staging[: buffer.size])))


def _unpack(buffers: Sequence[Buffer]) -> dict[str, Bytes]:
    found: dict[str, Bytes] = {}
    for buffer in buffers:
        content = buffer.ref.read() if buffer.ref else buffer.content
        found |= {key: content[start:end] for key, (start, end) in buffer.offsets.items()}
    return found
