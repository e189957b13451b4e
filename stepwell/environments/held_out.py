"""Chooses the rows that `split_validation_size` holds out, from a file of their 64-bit hashes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_CHUNK_ROWS = 2**16
_MAX_RANGE_BITS = 6
"""Each range of hashes costs a pass over the file, so past 2**22 rows the ranges grow, and not their number."""


def choose_held_out(hashes: BinaryIO, total: int, count: int) -> Iterator[bool]:
    """Marks the `count` rows with the lowest hashes. Rows with equal hashes stay together, unless all are equal."""
    wanted, smallest = count, (total, 0)
    # All hashes up to `last` are held out. After a group that was too large, only those in `later` are.
    last, later, has_gap = -1, set(), False
    for value, size in _groups(hashes, total):
        if size == total:
            return (row >= total - count for row in range(total))
        smallest = min(smallest, (size, value))
        if size > wanted:
            has_gap = True
            continue
        if has_gap:
            later.add(value)
        else:
            last = value
        if not (wanted := wanted - size):
            break
    if wanted == count:  # every group is too large
        later.add(smallest[1])
    return (value <= last or value in later for chunk in _chunks(hashes) for value in chunk.tolist())


def _groups(hashes: BinaryIO, total: int) -> Iterator[tuple[int, int]]:
    """Each hash and its number of rows, in rising order. One range of hashes is in memory at a time."""
    import numpy as np  # slow to import

    bits = min(max((total // _CHUNK_ROWS).bit_length(), 1), _MAX_RANGE_BITS)
    for prefix in range(2**bits):
        found = np.concatenate([chunk[chunk >> np.uint64(64 - bits) == prefix] for chunk in _chunks(hashes)])
        values, sizes = np.unique(found, return_counts=True)
        yield from zip(map(int, values), map(int, sizes), strict=True)


def _chunks(hashes: BinaryIO) -> Iterator["NDArray[np.uint64]"]:
    import numpy as np

    hashes.seek(0)
    while data := hashes.read(8 * _CHUNK_ROWS):
        yield np.frombuffer(data, dtype=">u8").astype(np.uint64)
