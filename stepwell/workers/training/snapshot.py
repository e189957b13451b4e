"""A rank's state, copied to the host, so that it can be written while training goes on."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from stepwell.workers.transfer.pinned import host_buffer
from stepwell.workers.transfer.shards import Shards

K = TypeVar("K")

_ALIGNMENT = 64
_FOR_BUFFERS = 2**20
"""Room for what a model stores besides its weights. If that is more, the first copy allocates anew."""


class Destination(NamedTuple):
    """Where a snapshot is written."""

    folder: Path
    create: Callable[[Path], AbstractContextManager[BinaryIO]]
    """Opens a new file of `folder`, to be written from start to end. Only rank 0 may write files in another way."""
    group: ProcessGroup | None
    """All ranks, for the writers' collectives alone. None if there is one rank."""


Snapshot = Callable[[Destination], None]
"""Writes a rank's part of a checkpoint. All ranks call theirs together, in any thread. Training may go on."""


class Verifier(Protocol):
    """Checks the files of a checkpoint that is being loaded."""

    def open(self, file: Path) -> AbstractContextManager[BinaryIO]:
        """`verify` need not read a file again that was read this way from start to end."""

    def verify(self) -> None:
        """Raises if any file is damaged. All ranks call it together."""


class Staging:
    """A rank's pinned host buffer. Each `copy` overwrites the one before.

    Tensors that are on the CPU need none. Their copies take the memory that the last update freed.
    """

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def reserve(self, shards: Shards) -> None:
        """For those weights and their moments. Pinning takes many times as long as a copy."""
        if blocks := [block.values for shard in shards.values() for block in shard.owned if block.values.is_cuda]:
            # Each has two moments and a step count, and each of the four is aligned.
            self._grow(sum(3 * each.nbytes + 4 * _ALIGNMENT for each in blocks) + _FOR_BUFFERS, blocks[0].device)

    @torch.no_grad()
    def copy(self, tensors: Mapping[K, Tensor]) -> dict[K, Tensor]:
        """Contiguous copies of plain tensors, complete when this returns."""
        if not (gpu := next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None)):
            return {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
        *starts, size = accumulate((-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in tensors.values()), initial=0)
        self._grow(size, gpu)
        copies = {}
        for (key, tensor), start in zip(tensors.items(), starts, strict=True):
            # A storage for each: `torch.save` writes the whole storage of a view.
            raw = torch.from_numpy(self._buffer.numpy()[start : start + tensor.nbytes])
            copy = (
                raw.view(tensor.dtype).view(tensor.shape) if tensor.numel() else torch.empty_like(tensor, device="cpu")
            )
            copies[key] = copy.copy_(tensor, non_blocking=True)
        torch.cuda.synchronize(gpu)
        return copies

    def _grow(self, size: int, gpu: torch.device) -> None:
        if len(self._buffer) < size:
            self._buffer = host_buffer(size, gpu)
