"""What the machines that will host the workers have, learnt without torch and without starting CUDA."""

import os
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import psutil

PROBE_TIMEOUT_S = 30
_MIB = 2**20


class Hardware(NamedTuple):
    node_gpus: Sequence[int]
    """The number of GPUs of each node that takes workers."""
    is_private: bool = True
    """Whether it is this machine alone, and no cluster that others may use too."""
    gpu_bytes: Sequence[int] = ()
    """The memory of each GPU. Empty if that of any could not be learnt."""
    lacks_transformer_engine: bool = False
    host_bytes: int | None = None
    """This machine's main memory. None for a cluster."""


def this_machine(*, all_gpus: bool = False) -> Hardware:
    """Only the GPUs in `CUDA_VISIBLE_DEVICES` count, unless `all_gpus`: in a Ray task, that variable is Ray's."""
    sizes = _gpu_bytes(None if all_gpus else os.environ.get("CUDA_VISIBLE_DEVICES"))
    return Hardware(
        [len(sizes)],
        gpu_bytes=sizes,
        lacks_transformer_engine=find_spec("transformer_engine") is None,
        host_bytes=psutil.virtual_memory().total,
    )


def _gpu_bytes(visible: str | None) -> list[int]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT_S, check=True).stdout
        gpus = [line.replace(" ", "").split(",") for line in listed.splitlines()]
        names = [index for index, _, _ in gpus] if visible is None else visible.replace(" ", "").split(",")
        # CUDA numbers unlike GPUs from the fastest on, and nvidia-smi by their buses.
        is_mixed, by_bus = len({size for _, _, size in gpus}) > 1, os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if is_mixed and not by_bus and len(names) < len(gpus) and any(map(str.isdecimal, names)):
            return []
        # A GPU that shares main memory has the size "[N/A]". A MIG slice is not listed, and so stays unknown too.
        return [
            int(mebibytes) * _MIB
            for name in names
            for index, uuid, mebibytes in gpus
            if name == index or (name.startswith("GPU-") and uuid.startswith(name))
        ]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
