"""The ranks of a trainer group, as torch's default process group."""

import os
import socket
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from stepwell.processes.addresses import interface_of
from stepwell.records.ranks import Ranks

T = TypeVar("T")

_hosted: list[TCPStore] = []


def listen(address: str) -> TCPStore:
    """Hosts a rendezvous store on a free port. Given no socket, torch would listen on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def use_interface_of(address: str) -> None:
    """Left to itself, gloo takes the address of the host's name, which is often a loopback one."""
    if interface := interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def host_rendezvous(address: str) -> int:
    """Called on rank 0. Returns the port, which is held from now on."""
    _hosted.append(listen(address))
    return _hosted[0].port


def join(rendezvous: tuple[str, int], own_address: str, rank: int, size: int, timeout_s: float) -> None:
    use_interface_of(own_address)
    if hasattr(os, "SCHED_BATCH") and not torch.cuda.is_available():
        # With more ranks than cores, gloo's polling thread preempts the thread whose lock it then spins on.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    timeout = timedelta(seconds=timeout_s)
    # A device mesh's groups take torch's module-level defaults, not the default group's timeout. The public
    # `set_timeout` works only on a group that exists, so it would not limit the wait while the ranks connect.
    vars(distributed.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    store = _hosted[0] if _hosted else TCPStore(*rendezvous, timeout=timeout)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


class DistributedRanks(Ranks):
    group: distributed.ProcessGroup | None = None
    """None stands for the default group."""

    def __init__(self) -> None:
        if distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values


class BackgroundRanks(DistributedRanks):
    """The same ranks in a CPU group of their own, since a group's collectives must come in one order on all ranks."""

    def __init__(self) -> None:
        super().__init__()
        if self.size > 1:
            self.group = cast(distributed.ProcessGroup, distributed.new_group(backend="gloo"))
