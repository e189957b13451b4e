"""What a bug report needs to know of this machine. It names no host, user or folder."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from stepwell.configs.secrets import redact

_LIBRARIES = (
    *("stepwell", "torch", "transformers", "peft", "triton", "vllm", "megatron-core", "transformer-engine"),
    *("ray", "prefect", "mlflow", "mooncake-transfer-engine", "mooncake-transfer-engine-non-cuda"),
)
_VARIABLES = re.compile(r"(NCCL|GLOO|VLLM|TORCH|PYTORCH|CUBLAS|OMP)_|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING)")
_GIB = 2**30


def describe_machine() -> dict[str, str]:
    cpu = platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    free = {"temporary": tempfile.gettempdir(), "shared memory": "/dev/shm"}
    return {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "cpu": f"{cpu}, {psutil.cpu_count()} cores",
        "memory": f"{psutil.virtual_memory().total / _GIB:.0f} GiB",
        "free space": ", ".join(
            f"{name} {shutil.disk_usage(path).free / _GIB:.1f} GiB"
            for name, path in free.items()
            if Path(path).is_dir()
        ),
    }


def listed_gpus() -> list[str]:
    """As the driver sees them, whatever torch makes of them."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,memory.free,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rsplit(", ", 3) for line in lines)
    return ["{}, {}, {} free, driver {}".format(*row) for row in rows if len(row) == 4]


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def relevant_variables() -> dict[str, str]:
    found = {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.match(name)}
    masked: dict[str, str] = redact({name: value for name, value in found.items() if not value.startswith("/")})
    return masked
