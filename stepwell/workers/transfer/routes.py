"""How a generator's rank reaches the trainer's weights. The driver hands these on, so this imports no torch."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class SharedMemoryRoute:
    """All of a version, in a segment of this node's memory."""

    path: str


@dataclass(frozen=True)
class IpcRoute:
    """Buckets in the memory of the trainer rank on the same device, which listens on this Unix socket."""

    socket: str


@dataclass(frozen=True)
class BroadcastRoute:
    """Buckets from the trainer's rank 0, over a process group in which that is rank 0 too."""

    rendezvous: tuple[str, int]
    rank: int
    size: int
    timeout_s: float


Route = SharedMemoryRoute | IpcRoute | BroadcastRoute


class Endpoints(NamedTuple):
    """Where a trainer rank waits for receivers."""

    ipc: IpcRoute | None
    rendezvous: tuple[str, int] | None
