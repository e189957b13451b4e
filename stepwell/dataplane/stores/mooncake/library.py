"""Mooncake's library, with each return code checked."""

import importlib
import os
import re
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from stepwell.configs.operations import MooncakeConfig
from stepwell.dataplane.stores.mooncake.loopback import is_loopback, listening_on_loopback
from stepwell.dataplane.stores.shard import StoreFull
from stepwell.errors import BadInput, DataLost, RunFailed

BATCH_KEYS = 128
"""The most keys in one call. Mooncake fails on batches of thousands."""
_NO_SPACE = -200
_PACKAGES = {"libibverbs": "libibverbs1", "libcurl": "libcurl4", "libnuma": "libnuma1"}
_MASTER_TIMEOUT_S = 20
_DEFAULTS = {
    "MC_STORE_CLIENT_SETUP_RETRIES": "3",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # or each transfer takes a new port, and they run out
    "MC_TCP_SLICE_SIZE": str(2**20),  # a tenth faster than its default of 64 KiB
}


def import_mooncake() -> ModuleType:
    try:
        return importlib.import_module("mooncake.store")
    except ImportError as error:
        missing = re.match(r"(lib[\w+-]+)\.so\S*: cannot open", str(error))
        if not missing:
            remedy = "Install stepwell's `mooncake` extra."
        elif missing[1].startswith("libcuda"):
            remedy = "This is its CUDA build: swap it for mooncake-transfer-engine-non-cuda."
        else:
            remedy = f"On Debian or Ubuntu: apt-get install {_PACKAGES.get(missing[1], ' '.join(_PACKAGES.values()))}"
        raise BadInput(f"data_plane.backend: Mooncake can't be loaded: {error}\n{remedy}") from None


def connect(settings: MooncakeConfig, master: str, address: str, segment_bytes: int) -> Any:
    """A client that mounts `segment_bytes` of this process's memory as a segment of the store."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if is_loopback(address):  # connections side by side are for real networks, and a tenth slower here
        os.environ.setdefault("MC_TCP_LANES_PER_PEER", "1")
    if settings.protocol == "rdma" and not any(Path("/sys/class/infiniband").glob("*")):
        raise BadInput(f"data_plane.mooncake.protocol: {socket.gethostname()} has no RDMA device. Use tcp.")
    if not is_listening(master, _MASTER_TIMEOUT_S if settings.master else 0):  # Mooncake itself would wait for 90 s
        if settings.master:
            raise RunFailed(f"no Mooncake master answers at {master}. Start it, or unset data_plane.mooncake.master.")
        raise DataLost("Mooncake's master is gone")
    client = import_mooncake().MooncakeDistributedStore()
    devices = ",".join(settings.rdma_devices)
    with listening_on_loopback(address):
        code = client.setup(address, "P2PHANDSHAKE", segment_bytes, 2**20, settings.protocol, devices, master)
    check([code], "connect")
    return client


def is_listening(master: str, timeout_s: float = 0) -> bool:
    """Whether the master at HOST:PORT accepts a connection within `timeout_s`."""
    host, _, port = master.rpartition(":")
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            return True
        except OSError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.2)


def check(codes: Iterable[int], action: str) -> None:
    for code in codes:
        if code == _NO_SPACE:
            raise StoreFull(
                "the store is full: Mooncake has no room. Nothing was dropped. Raise data_plane.capacity_gib."
            )
        if code < 0:
            raise DataLost(f"Mooncake could not {action} (its error {code})")
