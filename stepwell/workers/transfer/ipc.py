"""Buckets for a generator's rank on the trainer rank's own device. It reads them in place, in the trainer's memory.

On a GPU that memory is shared by CUDA IPC. A Unix socket carries the handle, and a message each way for each bucket.
It closes when either process ends, so neither is left waiting.
"""

import os
import pickle
import secrets
import socket
import struct
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from inspect import signature
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from stepwell.errors import DataLost
from stepwell.workers.transfer.buckets import Manifest
from stepwell.workers.transfer.pinned import synchronize
from stepwell.workers.transfer.shared_memory import Segment


class Arena:
    """The memory that buckets are gathered in."""

    def __init__(self, size: int, device: torch.device, *, is_shared: bool) -> None:
        self._segment = Segment.create(size) if is_shared and device.type == "cpu" else None
        self.memory = self._segment.memory if self._segment else torch.empty(size, dtype=torch.uint8, device=device)

    def handle(self) -> str | tuple[Any, ...]:
        """For one receiver: torch counts those that have yet to let go of CUDA memory."""
        return self._segment.path if self._segment else reduce_tensor(self.memory)[1]


def _open_arena(handle: str | tuple[Any, ...], device: torch.device) -> Tensor:
    if isinstance(handle, str):
        return Segment(handle).memory
    arguments = signature(rebuild_cuda_tensor).bind(*handle).arguments
    index = torch.cuda.current_device() if device.index is None else device.index
    # Each process numbers the GPUs that it sees from 0.
    memory: Tensor = rebuild_cuda_tensor(**arguments | {"storage_device": index})
    return memory


class IpcListener:
    """Receivers connect first and are accepted afterwards, so that no side waits for one that has died."""

    def __init__(self) -> None:
        self.name = f"\0stepwell-{secrets.token_hex(16)}"  # abstract, so that it leaves no file behind
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.name)
        self._socket.listen()
        self._socket.setblocking(False)

    def accept_all(self) -> list["IpcSender"]:
        senders = []
        with self._socket:
            while True:
                try:
                    senders.append(IpcSender(self._socket.accept()[0]))
                except BlockingIOError:
                    return senders
                except DataLost:  # another user's process
                    continue


class _End:
    def __init__(self, connected: socket.socket) -> None:
        with connected:
            _, user, _ = struct.unpack("iII", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user != os.geteuid():  # messages are pickles, and any user can reach an abstract socket
                raise DataLost("the socket for weights belongs to another user")
            self._connection = Connection(connected.detach())

    def close(self) -> None:
        self._connection.close()

    def _put(self, message: object) -> None:
        # `Connection.send` would leave a view of a `BytesIO` in an error's traceback, and collecting that can crash.
        self._connection.send_bytes(pickle.dumps(message))

    def _get(self) -> Any:
        return pickle.loads(self._connection.recv_bytes())

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | OSError | RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
                cause = str(error).partition("\n")[0][:200] or "the other side has gone"
                raise DataLost(f"the weight transfer on the device broke: {cause}") from None
            raise


class IpcSender(_End):
    def begin(self, manifest: Manifest, arena: Arena) -> None:
        """Returns once the receiver has opened the arena."""
        with self._closing_on_error():
            self._put((manifest.model_dump_json().encode(), arena.handle()))
            self._get()

    def send(self, data: Tensor) -> Callable[[], None]:
        synchronize(data.device)
        with self._closing_on_error():
            self._put(None)
        return self._wait_until_read

    def _wait_until_read(self) -> None:
        with self._closing_on_error():
            self._get()


class IpcReceiver(_End):
    def __init__(self, name: str, device: torch.device) -> None:
        self._device, connection = device, socket.socket(socket.AF_UNIX)
        if code := connection.connect_ex(name):
            connection.close()
            raise DataLost(f"the trainer's socket for weights can't be reached: {os.strerror(code)}")
        super().__init__(connection)

    def receive(self, version: str) -> Generator[tuple[str, Tensor]]:
        with self._closing_on_error():
            text, handle = self._get()
            manifest, memory = Manifest.read(text, version), _open_arena(handle, self._device)
            self._put(None)
            for bucket in manifest.buckets():
                self._get()
                yield from bucket.views(memory)
                synchronize(self._device)
                self._put(None)
