"""Names a driver's processes. A `psutil.Process` is a pid and a creation time, so no signal reaches a later process."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

WORKERS = ("trainer", "generator", "scorer", "reference", "store", "episode-worker")
RAY = ("ray-gcs", "raylet", "ray-agent", "ray-head")
RUNNERS = ("runner", "runner-fork-server")
Victims = dict[str, list[psutil.Process]]

# A child that was forked has its parent's command line, and a supervisor has its service's.
_BY_COMMAND = {
    "stepwell.processes.supervisor": "supervisor",
    "stepwell.flows.services.serve prefect": "prefect",
    "stepwell.workers.cluster.ray_head": "ray-head",
    "/gcs_server ": "ray-gcs",
    "/raylet/raylet ": "raylet",
    "/mooncake_master ": "mooncake-master",
    f"sleep {2**31 - 1}": "ray-agent",  # which stands in for the dashboard's
    "runtime_env/agent/main.py": "ray-agent",
    "Agent": "ray-agent",
}
_FORK_SERVER = "stepwell.workers.cluster.fork_server"
_WORKER_LOG = re.compile(rf"({'|'.join(WORKERS)})(-\d+)?\.log")


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False


def is_awake(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return is_alive(process) and process.status() != psutil.STATUS_STOPPED
    return False


def descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def by_name(processes: list[psutil.Process]) -> Victims:
    found = defaultdict(list)
    for process in processes:
        with suppress(psutil.Error, OSError):
            if is_awake(process) and (name := _name_of(process)):
                found[name].append(process)
    return dict(found)


def describe(process: psutil.Process) -> str:
    with suppress(psutil.Error, OSError):
        return f"{_name_of(process) or ' '.join(process.cmdline())[:100]} (pid {process.pid}, {process.status()})"
    return f"pid {process.pid}"


def _name_of(process: psutil.Process) -> str | None:
    """None for what is no victim: the check of the inputs, and the watchdogs of the processes that run user code."""
    command, pid = " ".join(process.cmdline()), process.pid
    if "episodes.runner_main" in command:
        return "runner" if os.getsid(pid) == pid else "runner-fork-server" if os.getpgid(pid) == pid else None
    if "stepwell.environments.grader" in command:
        return "reward-process" if os.getpgid(pid) == pid else None
    # Unlike workers.json, a worker's log names it while it is still starting.
    if log := _WORKER_LOG.fullmatch(Path(f"/proc/{pid}/fd/1").readlink().name):
        return log[1]
    if name := next((name for text, name in _BY_COMMAND.items() if text in command), None):
        return name
    if _FORK_SERVER in command:
        return "fork-server" if psutil.Process(process.ppid()).cmdline() != process.cmdline() else "new-worker"
    return "new-worker" if command.startswith("ray::") or "default_worker.py" in command else None
