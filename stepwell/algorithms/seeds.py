"""All randomness of a run, derived from its seed. No attempt, clock or arrival order enters it."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def derive_seed(run_seed: int, purpose: str, *position: int) -> int:
    """A 63-bit seed. Hashing keeps neighbouring runs, steps and samples on unrelated streams."""
    text = "/".join(map(str, (run_seed, purpose, *position)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1


def prompt_rows(run_seed: int, num_rows: int, cursor: int, count: int) -> list[int]:
    """The next `count` rows of an endless chain of per-epoch permutations, `cursor` rows in."""
    positions = (divmod(position, num_rows) for position in range(cursor, cursor + count))
    return [int(_permutation(run_seed, num_rows, epoch)[index]) for epoch, index in positions]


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


@lru_cache(maxsize=16)
def _permutation(run_seed: int, num_rows: int, epoch: int) -> NDArray[np.intp]:
    # numpy promises a stable raw stream across its versions, but not a stable `permutation`.
    keys = np.random.PCG64(derive_seed(run_seed, "epoch", epoch)).random_raw(num_rows)
    return np.argsort(keys, kind="stable")
