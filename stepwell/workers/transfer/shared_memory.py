"""A whole version in one segment of shared memory. Each trainer rank writes its shard, and nothing is gathered."""

import mmap
import os
import struct
import warnings
import weakref
from collections.abc import Generator
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from stepwell.errors import DataLost
from stepwell.workers.transfer.buckets import Manifest
from stepwell.workers.transfer.shards import Shards

_MANIFEST_SPAN = struct.Struct("qq")
"""The segment's last bytes: where its manifest starts and stops. They are zero while the weights are written."""


class Segment:
    """Memory with no name in any file system, so that it is freed however its processes end."""

    def __init__(self, path: str, *, writable: bool = False) -> None:
        self.path = path
        try:
            with Path(path).open("r+b" if writable else "rb") as file:
                self.map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise DataLost(f"the trainer's shared memory can't be opened: {error}") from None
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
            self.memory = torch.frombuffer(self.map, dtype=torch.uint8)

    @classmethod
    def create(cls, size: int) -> "Segment":
        """Other processes of this user can open its `path` for as long as this object lives."""
        try:
            descriptor = os.memfd_create("stepwell-weights")
            os.ftruncate(descriptor, size)
        except OSError as error:
            raise DataLost(f"there is no shared memory for the weights: {error}") from None
        segment = cls(f"/proc/{os.getpid()}/fd/{descriptor}", writable=True)
        weakref.finalize(segment, os.close, descriptor)
        return segment

    def alias(self, view: Tensor) -> Tensor:
        """A view of `memory`, with a storage of its own. Whatever saves or moves storages then sees no other weight."""
        offset = view.data_ptr() - self.memory.data_ptr()
        return torch.frombuffer(self.map, dtype=view.dtype, count=view.numel(), offset=offset).view(view.shape)


def matrices_together(shards: Shards) -> Shards:
    """Moves each block's biases behind its matrices, so that a generator can read neighbouring matrices as one."""
    blocks = groupby(shards, lambda name: name.rsplit(".", 2)[0])
    return {name: shards[name] for _, names in blocks for name in sorted(names, key=lambda n: len(shards[n].shape) < 2)}


def segment_bytes(manifest: Manifest) -> int:
    """With room for the longer name of any later version."""
    return manifest.as_one_bucket().stop + len(manifest.model_dump_json().encode()) + mmap.PAGESIZE


def unseal(segment: Segment) -> None:
    _MANIFEST_SPAN.pack_into(segment.map, -_MANIFEST_SPAN.size, 0, 0)


def seal(segment: Segment, manifest: Manifest) -> None:
    """Marks the weights as complete. They don't change until `unseal`."""
    start, text = manifest.as_one_bucket().stop, manifest.model_dump_json().encode()
    segment.map[start : start + len(text)] = text
    _MANIFEST_SPAN.pack_into(segment.map, -_MANIFEST_SPAN.size, start, start + len(text))


class SharedMemoryReceiver:
    def __init__(self, path: str) -> None:
        self._segment, self._received = Segment(path), b""

    def receive(self, version: str) -> Generator[tuple[str, Tensor]]:
        """The weights are read-only views of the segment, which stay right for as long as it `is_unchanged`."""
        if not (text := self._manifest()):
            raise DataLost("the trainer's shared memory holds no complete version")
        manifest, self._received = Manifest.read(text, version), text
        yield from manifest.as_one_bucket().views(self._segment.memory)

    def is_unchanged(self) -> bool:
        """Whether the segment is still sealed with the version that was last received."""
        return self._manifest() == self._received

    def _manifest(self) -> bytes:
        start, stop = _MANIFEST_SPAN.unpack_from(self._segment.map, -_MANIFEST_SPAN.size)
        return self._segment.map[start:stop]
