"""Introduces workers that have just started to each other."""

from collections.abc import Sequence

from stepwell.configs.operations import DataPlaneConfig
from stepwell.dataplane.stores.mooncake.store import MooncakeStore
from stepwell.dataplane.stores.protocol import Store
from stepwell.dataplane.stores.shard import StoreShards
from stepwell.dataplane.stores.simple import SimpleStore
from stepwell.workers.actors.store import StoreWorker
from stepwell.workers.cluster.handles import WorkerGroup
from stepwell.workers.cluster.runtime import Host

_MODULE = "stepwell.workers.training.process_group"


def form_process_group(hosts: WorkerGroup[Host], addresses: Sequence[str], timeout_s: float) -> None:
    """The ranks meet at rank 0's address."""
    rendezvous = addresses[0], hosts.first.run(f"{_MODULE}:host_rendezvous", addresses[0])
    hosts.submit(
        lambda host, rank: host.run(f"{_MODULE}:join", rendezvous, addresses[rank], rank, hosts.size, timeout_s)
    ).results()


def form_store(
    stores: WorkerGroup[StoreWorker], addresses: Sequence[str], shards: StoreShards, settings: DataPlaneConfig
) -> Store:
    if settings.backend == "simple":
        return SimpleStore(shards)
    master = settings.mooncake.master or stores.first.start_master(addresses[0])
    segments = stores.map(lambda store, address: store.mount_segment(master, address), addresses)
    return MooncakeStore(shards, settings.mooncake, master, segments)
