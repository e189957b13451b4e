"""All randomness of a run, derived from its seed. No attempt, clock or arrival order enters it."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_BLOCK_ROWS = 2**16


def derive_seed(run_seed: int, purpose: str, *position: int) -> int:
    """A 63-bit seed. Hashing keeps neighbouring runs, steps and samples on unrelated streams."""
    text = "/".join(map(str, (run_seed, purpose, *position)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1


def prompt_rows(run_seed: int, num_rows: int, cursor: int, count: int) -> list[int]:
    """The next `count` rows of an endless chain of per-epoch permutations, `cursor` rows in."""
    positions = (divmod(position, num_rows) for position in range(cursor, cursor + count))
    return [_row_at(derive_seed(run_seed, "epoch", epoch), num_rows, index) for epoch, index in positions]


def mixed_rows(run_seed: int, sizes: Sequence[int], weights: Sequence[float], cursor: int, count: int) -> list[int]:
    """As `prompt_rows`, for datasets whose rows follow each other. Each has epochs of its own.

    A dataset's draw j is due at (j + 1/2) / its share, so any stretch of draws keeps closely to the shares.
    """
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    half, rows = Fraction(1, 2), []
    taken = [math.ceil(max(0, cursor - len(sizes)) * share - half) for share in shares]
    while sum(taken) < cursor + count:
        i = min(range(len(sizes)), key=lambda i: (taken[i] + half) / shares[i])
        if sum(taken) >= cursor:
            rows.append(sum(sizes[:i]) + prompt_rows(derive_seed(run_seed, "dataset", i), sizes[i], taken[i], 1)[0])
        taken[i] += 1
    return rows


def _row_at(seed: int, num_rows: int, index: int) -> int:
    """An epoch takes the rows in the order of their random keys. Sorting a block at a time keeps memory flat."""
    starts = _block_starts(seed, num_rows)
    block = bisect_right(starts, index) - 1
    return int(_sorted_block(seed, num_rows, block)[index - starts[block]])


@lru_cache(maxsize=64)
def _block_starts(seed: int, num_rows: int) -> list[int]:
    count = _num_blocks(num_rows)
    sizes = sum(np.bincount(blocks, minlength=count) for _, _, blocks in _keys(seed, num_rows))
    return [0, *np.cumsum(sizes).tolist()]


@lru_cache(maxsize=16)
def _sorted_block(seed: int, num_rows: int, block: int) -> NDArray[np.intp]:
    rows, keys = [], []
    for start, chunk, blocks in _keys(seed, num_rows):
        inside = np.flatnonzero(blocks == block)
        rows.append(start + inside)
        keys.append(chunk[inside])
    return np.concatenate(rows)[np.argsort(np.concatenate(keys), kind="stable")]


def _keys(seed: int, num_rows: int) -> Iterator[tuple[int, NDArray[np.uint64], NDArray[np.intp]]]:
    """Each chunk's first row, its keys, and their blocks, which divide the keys' range evenly and in order."""
    # numpy promises a stable raw stream across its versions, but not a stable `permutation`.
    stream = np.random.PCG64(seed)
    for start in range(0, num_rows, _BLOCK_ROWS):
        keys = stream.random_raw(min(_BLOCK_ROWS, num_rows - start))
        yield start, keys, ((keys >> 32) * _num_blocks(num_rows) >> 32).astype(np.intp)


def _num_blocks(num_rows: int) -> int:
    return math.ceil(num_rows / _BLOCK_ROWS)
