"""One rank's copies of its own shard of the weights, in main memory."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from stepwell.workers.transfer.pinned import host_buffer, synchronize

_ALIGNMENT = 64


class ShardCopies:
    """Parameters are copied as the kernels hold them, after any repacking by vLLM."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._buffers: dict[int, Tensor] = {}
        self._spare: Tensor | None = None
        """The buffer that was dropped last. Each step drops a copy and makes one, and pinning is slow."""

    @torch.no_grad()
    def save(self, key: int) -> None:
        buffer, self._spare = self._spare, None
        if buffer is None:
            buffer = host_buffer(self._offsets()[-1], self._device)
        self._buffers[key] = buffer
        for (_, copy), parameter in zip(self.tensors(key), self._model.parameters(), strict=True):
            copy.copy_(parameter, non_blocking=True)
        synchronize(self._device)

    def tensors(self, key: int) -> list[tuple[str, Tensor]]:
        buffer = self._buffers[key]
        return [
            (name, buffer[start : start + parameter.nbytes].view(parameter.dtype).view(parameter.shape))
            for (name, parameter), start in zip(self._model.named_parameters(), self._offsets(), strict=False)
        ]

    def drop(self, key: int) -> None:
        self._spare = self._buffers.pop(key)

    def _offsets(self) -> list[int]:
        """Where each parameter starts in a buffer, and then the buffer's size."""
        sizes = (-(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT for parameter in self._model.parameters())
        return list(accumulate(sizes, initial=0))
