"""Runs the `stepwell` command and measures it from outside."""

import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

os.environ.setdefault("PREFECT_API_URL", "")  # the embedded server, whatever a Prefect profile names

GIB = 2**30
NOISE_REWARD = f"env.rewards=['{Path(__file__).resolve().with_name('noise_reward.py')}:noise']"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    cpu = names[0].partition(":")[2].strip() if names else platform.processor()
    return f"{cpu}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / GIB:.0f} GiB"


def start(*words: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "stepwell", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def report(*words: object) -> list[dict]:
    """The JSON lines of `stepwell status` or `stepwell metrics`."""
    command = [sys.executable, "-m", "stepwell", *map(str, words), "--json"]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def memory_of(pid: int) -> dict[int, int]:
    """The proportional set size of a process and of each descendant, which counts shared pages once."""
    sizes = {}
    with suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.Error):
                sizes[process.pid] = process.memory_full_info().pss
    return sizes


def measure(*words: object) -> tuple[float, float]:
    return watch(start(*words))


def watch(process: subprocess.Popen) -> tuple[float, float]:
    """Seconds until it exits, and the peak GiB of all its processes, sampled every 2 seconds."""
    began, peak = time.monotonic(), 0
    while process.poll() is None:
        peak = max(peak, sum(memory_of(process.pid).values()))
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
    if process.returncode:
        sys.exit(f"{process.args[1:4]} ended with status {process.returncode}")
    return time.monotonic() - began, peak / GIB


def tiny_model(folder: Path) -> Path:
    script = "import sys, pathlib, tests.tiny; tests.tiny.save_tiny_model(pathlib.Path(sys.argv[1]))"
    subprocess.run(
        [sys.executable, "-c", script, folder], cwd=Path(__file__).parents[1], check=True, capture_output=True
    )
    return folder
