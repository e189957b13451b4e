"""A pool of memory that is registered with Mooncake. New pages and registering them cost more than a transfer."""

import weakref
from typing import Any

import numpy as np

from stepwell.dataplane.codec import Bytes
from stepwell.dataplane.stores.mooncake.library import check

BLOCK_BYTES = 17 * 2**20
"""Room for one buffer, or one bucket of weights with its header."""


class BufferPool:
    """Holds no more blocks than were ever in use at once."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._blocks: list[Bytes] = []
        self._free: list[int] = []

    def take(self, size: int) -> Bytes:
        """`size` bytes of a block, which returns to the pool once the last view of them is gone."""
        number = next((n for n in self._free[::-1] if len(self._blocks[n]) >= size), len(self._blocks))
        if number < len(self._blocks):
            self._free.remove(number)
        else:
            block = np.empty(max(size, BLOCK_BYTES), np.uint8)
            check([self._client.register_buffer(block.ctypes.data, len(block))], "register a buffer")
            self._blocks.append(block)
        # Not a slice, whose own views would refer to the block and not to the slice.
        view = np.frombuffer(self._blocks[number].data, np.uint8, size)
        weakref.finalize(view, self._free.append, number)
        return view
