"""A generator rank's end of a route."""

from collections.abc import Generator
from typing import Protocol

import torch
from torch import Tensor

from stepwell.workers.transfer.broadcast import Broadcast
from stepwell.workers.transfer.ipc import IpcReceiver
from stepwell.workers.transfer.routes import IpcRoute, Route, SharedMemoryRoute
from stepwell.workers.transfer.shared_memory import SharedMemoryReceiver


class Receiver(Protocol):
    def receive(self, version: str) -> Generator[tuple[str, Tensor]]:
        """Each weight, whole. It may be overwritten once the next is asked for.

        Raises `DataLost` if the route breaks. Close the generator if you stop early, which frees the sender.
        """


def open_route(route: Route, device: torch.device) -> Receiver:
    if isinstance(route, SharedMemoryRoute):
        return SharedMemoryReceiver(route.path)
    if isinstance(route, IpcRoute):
        return IpcReceiver(route.socket, device)
    return Broadcast(route, device)
