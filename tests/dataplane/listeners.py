"""Runs on a host of a `Lan`. Prints the ports of each case, and waits for a line before it goes on."""

import json
import socket
import sys
from pathlib import Path

import psutil

from stepwell.configs.loader import load_recipe
from stepwell.dataplane.client import DataPlaneClient
from stepwell.dataplane.stores.mooncake.loopback import listening_on_loopback
from stepwell.dataplane.stores.mooncake.store import MooncakeStore
from stepwell.dataplane.stores.shard import LocalShards
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.actors.store import StoreWorker


def ports():
    """Of every process in this network namespace."""
    return {each.laddr.port for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}


def tell(found):
    print(json.dumps(sorted(found)), flush=True)
    input()


def use_mooncake(address):
    before, recipe = ports(), load_recipe("quickstart")
    worker = StoreWorker(WorkerSetup(recipe, None, Path.cwd(), 1, store_capacity=2**20))
    master = worker.start_master(address)
    with worker._service:
        segments = [worker.mount_segment(master, address)]
        store = MooncakeStore(LocalShards([worker]), recipe.data_plane.mooncake, master, segments).open(address, None)
        DataPlaneClient(store).put({"key": ["value"]})
        assert DataPlaneClient(store).get(["key"]) == [["value"]]
        tell(ports() - before)
        store.close()
        worker._owner._client.close()


if __name__ == "__main__":
    Path("logs").mkdir()
    bystander = socket.create_server(("", 0))
    with listening_on_loopback("127.0.0.1"):
        early = socket.create_server(("", 0))
        tell([early.getsockname()[1]])
        accepted, _ = early.accept()
    tell([bystander.getsockname()[1]])
    use_mooncake("127.0.0.1")
    use_mooncake(sys.argv[1])
