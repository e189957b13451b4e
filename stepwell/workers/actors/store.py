"""The store's worker on one node. With Mooncake it also lends the node's segment, and rank 0 runs the master."""

import os
import socket
import threading
import time
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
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
        """Returns where it listens. It ends with this process, or when it hangs."""
        with socket.create_server((address, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
            port, metrics_port = first.getsockname()[1], second.getsockname()[1]
        command = [str(Path(str(import_mooncake().__file__)).with_name("mooncake_master"))]
        command += [f"--rpc_address={address}", f"--rpc_port={port}", "--rpc_thread_num=4"]
        command += [f"--metrics_host={LOOPBACK}", f"--metrics_port={metrics_port}", "--enable_metric_reporting=false"]
        log = Journal(self._setup.run_folder).logs / "mooncake-master.log"
        self._service = Service("Mooncake's master", command, os.environ, log, grace_s=0)
        self._service.wait_until(
            lambda: is_listening(f"{address}:{port}") and is_listening(f"{LOOPBACK}:{metrics_port}")
        )
        watched = self._service, metrics_port, self._setup.recipe.recovery.deadlines.heartbeat / 2
        threading.Thread(target=_end_if_hung, args=watched, name="mooncake-master", daemon=True).start()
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


def _end_if_hung(master: Service, metrics_port: int, patience_s: float) -> None:
    """Every worker that calls a hung master hangs too, and would be blamed for it in turn. A dead one refuses them."""
    misses = 0
    while misses < 2:  # one may be this process's own pause
        try:
            with closing(HTTPConnection(LOOPBACK, metrics_port, timeout=patience_s / 2)) as connection:
                connection.request("GET", "/health")
                connection.getresponse().read()
        except TimeoutError:
            misses += 1
        except (OSError, HTTPException):
            return
        else:
            misses = 0
            time.sleep(patience_s / 10)
    with master:
        print(f"Mooncake's master has not answered for {patience_s:g} s. Ending it.")
