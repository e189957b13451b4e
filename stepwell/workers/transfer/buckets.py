"""Where each weight lies in the memory that carries it. Sender and receiver both derive that from a `Manifest`."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from pydantic import BaseModel
from torch import Tensor

from stepwell.errors import DataLost
from stepwell.workers.transfer.shards import Shards

BUCKET_BYTES = 64 * 2**20
_ALIGNMENT = 64


def padded_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class Bucket(NamedTuple):
    """Whole weights, one after the other, from byte `start` to `stop`."""

    start: int
    stop: int
    dtype: torch.dtype
    shapes: dict[str, tuple[int, ...]]

    def data(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.stop]

    def views(self, memory: Tensor) -> Iterator[tuple[str, Tensor]]:
        at = self.start
        for name, shape in self.shapes.items():
            yield name, memory[at : at + math.prod(shape) * self.dtype.itemsize].view(self.dtype).view(shape)
            at += padded_bytes(shape, self.dtype)

    def overlaps(self, other: "Bucket") -> bool:
        return self.start < other.stop and other.start < self.stop


class Manifest(BaseModel, frozen=True):
    """What a version is made of."""

    version: str
    dtype: str
    shapes: dict[str, tuple[int, ...]]
    bucket_bytes: int

    @classmethod
    def of(cls, version: str, shards: Shards, dtype: torch.dtype) -> Self:
        shapes = {name: tuple(shard.shape) for name, shard in shards.items()}
        return cls(version=version, dtype=str(dtype).removeprefix("torch."), shapes=shapes, bucket_bytes=BUCKET_BYTES)

    @classmethod
    def read(cls, text: bytes, version: str) -> Self:
        manifest = cls.model_validate_json(text)
        if manifest.version != version:
            raise DataLost(f"the trainer sent {manifest.version}, not {version}")
        return manifest

    def as_one_bucket(self) -> Bucket:
        dtype = getattr(torch, self.dtype)
        return Bucket(0, sum(padded_bytes(shape, dtype) for shape in self.shapes.values()), dtype, self.shapes)

    def buckets(self) -> list[Bucket]:
        """They alternate between the halves of an arena, so that one can be filled while the other travels.

        The arena is twice `bucket_bytes`, or as large as the largest weight. A weight too large for a half goes alone.
        """
        dtype = getattr(torch, self.dtype)
        sizes = {name: padded_bytes(shape, dtype) for name, shape in self.shapes.items()}
        half = max(self.bucket_bytes, max(sizes.values()) // 2) // _ALIGNMENT * _ALIGNMENT
        buckets: list[Bucket] = []
        for name, size in sizes.items():
            if not buckets or buckets[-1].stop - buckets[-1].start + size > half:
                start = half if buckets and buckets[-1].stop <= half and size <= half else 0
                buckets.append(Bucket(start, start, dtype, {}))
            buckets[-1].shapes[name] = self.shapes[name]
            buckets[-1] = buckets[-1]._replace(stop=buckets[-1].stop + size)
        return buckets


def arena_bytes(buckets: Sequence[Bucket]) -> int:
    return max(bucket.stop for bucket in buckets)
