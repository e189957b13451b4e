"""The store's worker on one node. With Mooncake it also lends the node's segment, and rank 0 runs the master."""

import os
import socket
from dataclasses import replace
from pathlib import Path

from stepwell.dataplane.stores.mooncake.library import import_mooncake, is_listening
from stepwell.dataplane.stores.mooncake.owner import SegmentOwner
from stepwell.dataplane.stores.mooncake.store import Segment
from stepwell.dataplane.stores.shard import StoreShard, SweepResult
from stepwell.errors import Gone
from stepwell.processes.addresses import LOOPBACK
from stepwell.processes.supervisor import Service
from stepwell.records.journal import Journal
from stepwell.workers.actors.base import WorkerSetup


class StoreWorker:
    def __init__(self, setup: WorkerSetup) -> None:
        self._setup, self._settings = setup, setup.recipe.data_plane.mooncake
        self.shard = shard = StoreShard(setup.store_capacity)
        self.put, self.keep, self.get, self.copy = shard.put, shard.keep, shard.get, shard.copy
        self._master: str | None = None
        self._owner: SegmentOwner | None = None
        self._service: Service | None = None

    def start_master(self, address: str) -> str:
        """Returns where it listens. It ends with this process."""
        with socket.create_server((address, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
            port, metrics_port = first.getsockname()[1], second.getsockname()[1]
        command = [str(Path(str(import_mooncake().__file__)).with_name("mooncake_master"))]
        command += [f"--rpc_address={address}", f"--rpc_port={port}", "--rpc_thread_num=4"]
        command += [f"--metrics_host={LOOPBACK}", f"--metrics_port={metrics_port}", "--enable_metric_reporting=false"]
        log = Journal(self._setup.run_folder).logs / "mooncake-master.log"
        self._service = Service("Mooncake's master", command, os.environ, log, grace_s=0)
        self._service.wait_until(lambda: is_listening(f"{address}:{port}"))
        return f"{address}:{port}"

    def mount_segment(self, master: str, address: str) -> Segment:
        self._master, self._owner = master, SegmentOwner(self._settings, master, address, self._setup.store_capacity)
        return self._owner.segment

    def check_health(self) -> None:
        if self._master and self._owner and not (is_listening(self._master) and self._owner.is_connected()):
            raise Gone("lost Mooncake's master")

    def sweep(self, prefix: str) -> SweepResult:
        self.check_health()
        swept = self.shard.sweep(prefix)
        if self._owner:
            self._owner.remove(swept.freed)
        return replace(swept, freed=[])
