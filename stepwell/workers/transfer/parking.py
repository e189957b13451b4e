"""Taking tensors off a device and bringing them back. Only their storage moves, so every view and reference holds."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from stepwell.workers.transfer.pinned import host_buffer, synchronize


class Parking:
    """For one set of tensors. Nothing may read them while they are parked.

    `values` says what they hold: `changing` ones are copied to the host each time, `frozen` ones only the first time,
    and `unneeded` ones come back with any content.
    """

    def __init__(self, device: torch.device, values: Literal["changing", "frozen", "unneeded"]) -> None:
        self._device, self._values = device, values
        self._host: Tensor | None = None
        self._sizes: list[int] = []
        self._parked: list[torch.UntypedStorage] = []

    def place(self, tensors: Iterable[Tensor], on_device: bool) -> None:
        """Does nothing if they are already there."""
        if on_device and self._parked:
            self._restore()
        elif not on_device and not self._parked:
            self._park(tensors)

    def _park(self, tensors: Iterable[Tensor]) -> None:
        here = (each.untyped_storage() for each in tensors if each.device.type == self._device.type)
        # A storage that is empty belongs to another set too, and is parked with that.
        storages = list({id(each): each for each in here if each.nbytes() and each.resizable()}.values())
        sizes = [storage.nbytes() for storage in storages]
        is_saved, self._sizes = self._values == "frozen" and sizes == self._sizes, sizes
        if self._values != "unneeded" and not is_saved:
            if self._host is None or len(self._host) < sum(sizes):
                self._host = None  # so that the new one can take its memory
                self._host = host_buffer(sum(sizes), self._device)
            for host, device in self._copies(storages):
                host.copy_(device, non_blocking=True)
            synchronize(self._device)
        for storage in storages:
            storage.resize_(0)
        self._parked = storages

    def _restore(self) -> None:
        for storage, size in zip(self._parked, self._sizes, strict=True):
            storage.resize_(size)
        if self._values != "unneeded":
            for host, device in self._copies(self._parked):
                device.copy_(host, non_blocking=True)
            synchronize(self._device)
        self._parked = []

    def _copies(self, storages: list[torch.UntypedStorage]) -> Iterable[tuple[Tensor, Tensor]]:
        """Each storage's place in the host buffer, and its own bytes."""
        assert self._host is not None
        for storage, size, end in zip(storages, self._sizes, accumulate(self._sizes), strict=True):
            yield self._host[end - size : end], torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)


def release_cached_memory(device: torch.device) -> None:
    """Gives what torch's allocator holds unused back to the GPU, for another process."""
    if device.type == "cuda":
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
