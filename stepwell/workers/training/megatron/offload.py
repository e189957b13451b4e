"""Leaving the GPU. Megatron keeps many views of a few flat buffers, so the memory moves and the tensors stay."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Parking:
    def __init__(self) -> None:
        self._parked: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []

    def park(self, tensors: Iterable[Tensor], *, keep: bool) -> None:
        """Frees the tensors' memory. With `keep`, their values wait in main memory."""
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if size := storage.nbytes():
                self._parked.append((storage, size, torch.UntypedStorage(size).copy_(storage) if keep else None))
                storage.resize_(0)

    def restore(self) -> None:
        while self._parked:
            storage, size, values = self._parked.pop()
            storage.resize_(size)
            if values is not None:
                storage.copy_(values)
