"""Introduces workers that have just started to each other."""

from collections.abc import Callable, Sequence
from typing import Any

from stepwell.configs.operations import DataPlaneConfig
from stepwell.dataplane.stores.mooncake.store import MooncakeStore
from stepwell.dataplane.stores.protocol import Store
from stepwell.dataplane.stores.shard import StoreShards
from stepwell.dataplane.stores.simple import SimpleStore

CallEach = Callable[[str, Sequence[tuple[Any, ...]]], list[Any]]
"""Calls a method on a role's first ranks, one for each set of arguments."""


def form_process_group(call_each: CallEach, addresses: Sequence[str], timeout_s: float) -> None:
    """The ranks meet at rank 0's address."""
    (port,) = call_each("run", [("stepwell.workers.training.process_group:host_rendezvous", addresses[0])])
    join, meeting = "stepwell.workers.training.process_group:join", (addresses[0], port)
    call_each("run", [(join, meeting, at, rank, len(addresses), timeout_s) for rank, at in enumerate(addresses)])


def form_store(call_each: CallEach, addresses: Sequence[str], shards: StoreShards, settings: DataPlaneConfig) -> Store:
    if settings.backend == "simple":
        return SimpleStore(shards)
    master = settings.mooncake.master or call_each("start_master", [(addresses[0],)])[0]
    segments = call_each("mount_segment", [(master, address) for address in addresses])
    return MooncakeStore(shards, settings.mooncake, master, segments)
