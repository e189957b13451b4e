"""A policy version's weights, as bounded buckets plus a manifest. Tensors are raw bytes here."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stepwell.dataplane.client import DataPlaneClient
from stepwell.errors import DataLost

BUCKET_BYTES = 16 * 2**20
_BUCKETS_PER_CALL = 8
"""Buckets are written several at a time, because a call to a shard takes as long as moving one."""

FingerprintKind = Literal["xxh3", "sum"]


@dataclass(frozen=True)
class Version:
    """The number says how many steps were applied; the fingerprint tells drifted weights apart."""

    number: int
    fingerprint: str

    @classmethod
    def as_loaded(cls, revision: str) -> "Version":
        """The weights that a generator read from the model's own files."""
        return cls(0, f"revision {revision}")


@dataclass(frozen=True)
class RawTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


def publish_weights(
    client: DataPlaneClient,
    prefix: str,
    version: Version,
    tensors: Iterable[RawTensor],
    bucket_bytes: int = BUCKET_BYTES,
) -> None:
    """Streams `tensors` into buckets, splitting large ones. The manifest is written last."""
    entries: list[tuple[str, str, tuple[int, ...], int]] = []
    buckets, count = enumerate(_fill_buckets(tensors, bucket_bytes, entries)), 0

    def parts() -> Iterator[dict[str, list[NDArray[np.uint8]]]]:
        nonlocal count
        while some := {f"{prefix}/{number}": pieces for number, pieces in islice(buckets, _BUCKETS_PER_CALL)}:
            count += len(some)
            yield some

    client.put_parts(parts(), by_reference=True)
    client.put({f"{prefix}/manifest": [{"version": asdict(version), "buckets": count, "tensors": entries}]})


def _fill_buckets(tensors: Iterable[RawTensor], size: int, entries: list[Any]) -> Iterator[list[NDArray[np.uint8]]]:
    """Yields each bucket's pieces, and appends each tensor's manifest entry to `entries`."""
    pieces: list[NDArray[np.uint8]] = []
    room = size
    for tensor in tensors:
        rest, count = tensor.data, 0
        while count == 0 or len(rest):
            if room == 0 or (count == 0 and room < len(rest) <= size):  # a split tensor has to be joined again
                yield pieces
                pieces, room = [], size
            piece, rest = rest[:room], rest[room:]
            pieces.append(piece)
            count, room = count + 1, room - len(piece)
        entries.append((tensor.name, tensor.dtype, tensor.shape, count))
    if pieces:
        yield pieces


def pull_weights(client: DataPlaneClient, prefix: str, version: Version) -> Iterator[RawTensor]:
    """Streams back what `publish_weights` wrote, holding a few buckets at a time."""
    ((manifest,),) = client.get([f"{prefix}/manifest"])
    if Version(**manifest["version"]) != version:
        raise DataLost(f"{prefix} holds {Version(**manifest['version'])}, not {version}")
    pieces = chain.from_iterable(client.stream([f"{prefix}/{number}" for number in range(manifest["buckets"])]))
    for name, dtype, shape, count in manifest["tensors"]:
        data = next(pieces) if count == 1 else np.concatenate([next(pieces) for _ in range(count)])
        yield RawTensor(name, dtype, tuple(shape), data)
