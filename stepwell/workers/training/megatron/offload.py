"""Offloading. Megatron keeps many views of a few flat buffers, so their storage moves and the tensors stay."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class StorageOffloader:
    def __init__(self) -> None:
        self._offloaded: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []

    def offload(self, tensors: Iterable[Tensor], *, keep: bool) -> None:
        """Frees the tensors' memory. With `keep`, their values are first copied to main memory."""
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if size := storage.nbytes():
                self._offloaded.append((storage, size, torch.UntypedStorage(size).copy_(storage) if keep else None))
                storage.resize_(0)

    def onload(self) -> None:
        while self._offloaded:
            storage, size, values = self._offloaded.pop()
            storage.resize_(size)
            if values is not None:
                storage.copy_(values)
