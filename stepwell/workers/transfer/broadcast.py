"""Buckets from the trainer's rank 0 to generators' ranks on other devices: over NCCL, or gloo on CPUs."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from stepwell.errors import DataLost
from stepwell.workers.transfer.buckets import Bucket, Manifest, arena_bytes
from stepwell.workers.transfer.ipc import Arena
from stepwell.workers.transfer.pinned import synchronize
from stepwell.workers.transfer.routes import BroadcastRoute


class Broadcast:
    """One rank of a process group of its own. All ranks build it together. Rank 0 passes the store that it hosts."""

    def __init__(self, route: BroadcastRoute, device: torch.device, store: TCPStore | None = None) -> None:
        self._device = device
        self._group: Any = None
        library: Any = distributed
        backend = library.ProcessGroupNCCL if device.type == "cuda" else library.ProcessGroupGloo
        timeout = timedelta(seconds=route.timeout_s)
        with self._closing_on_error():
            self._store = store or TCPStore(*route.rendezvous, timeout=timeout)
            self._group = backend(self._store, route.rank, route.size, timeout)
            self._start(self._empty(1))()  # NCCL connects, and reads its settings, only on first use
            synchronize(device)

    def begin(self, manifest: Manifest, arena: Arena) -> None:
        text = bytearray(manifest.model_dump_json().encode())
        self._start(torch.tensor([len(text)], device=self._device))()
        self._start(torch.frombuffer(text, dtype=torch.uint8).to(self._device))()

    def send(self, data: Tensor) -> Callable[[], None]:
        return self._start(data)

    def receive(self, version: str) -> Generator[tuple[str, Tensor]]:
        with self._closing_on_error():
            self._start(size := torch.zeros(1, dtype=torch.long, device=self._device))()
            self._start(text := self._empty(int(size)))()
            buckets = Manifest.read(text.cpu().numpy().tobytes(), version).buckets()
            memory, waiting = self._empty(arena_bytes(buckets)), deque(buckets)
            arriving: deque[tuple[Bucket, Callable[[], None]]] = deque()
            while waiting or arriving:
                while waiting and not any(waiting[0].overlaps(bucket) for bucket, _ in arriving):
                    arriving.append((waiting[0], self._start(waiting.popleft().data(memory))))
                bucket, wait = arriving.popleft()
                wait()
                yield from bucket.views(memory)
            synchronize(self._device)

    def close(self) -> None:
        """With gloo, that frees the ranks that wait for this one. With NCCL, the driver replaces them."""
        if self._group is not None:
            self._group.abort()
        self._group = None

    def _start(self, tensor: Tensor) -> Callable[[], None]:
        """Returns what waits for it. On a GPU, both are ordered with the current stream's work, and neither blocks."""
        if self._group is None:
            raise DataLost("the weight broadcast broke earlier")
        with self._closing_on_error():
            work = self._group.broadcast(tensor, 0)

        def wait() -> None:
            with self._closing_on_error():
                work.wait()

        return wait

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
                raise DataLost(f"the weight broadcast broke: {str(error).splitlines()[0][:200]}") from None
            raise
