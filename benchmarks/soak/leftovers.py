"""What a finished command has left behind: processes, shared memory and scratch files."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.soak.victims import describe, is_alive
from stepwell.processes.leases import kill_until_gone
from stepwell.records.files import PARTIAL

_GRACE_S = 10
_KEPT = ("stepwell-leases-", "torchinductor_")
"""Folders that all of a user's commands share. They stay, but must be empty."""


def shared_memory() -> set[Path]:
    return set(Path("/dev/shm").iterdir())


def find(seen: Collection[psutil.Process], scratch: Path, home: Path, run_dir: Path, shared: set[Path]) -> list[str]:
    """`scratch` is the command's TMPDIR, and `shared` is what `shared_memory` gave before it began."""
    deadline = time.monotonic() + _GRACE_S
    while (processes := _processes(seen, scratch)) and time.monotonic() < deadline:
        time.sleep(0.1)
    files = [path for top in scratch.iterdir() for path in (top.iterdir() if top.name.startswith(_KEPT) else [top])]
    files += [*home.glob("scratch/*"), *run_dir.rglob(f"{PARTIAL}*")]
    return [
        *(f"process left: {describe(process)}" for process in processes),
        *(f"shared memory left: {path}" for path in shared_memory() - shared if not _is_mapped(path)),
        *(f"scratch left: {path}" for path in files),
    ]


def end(seen: Collection[psutil.Process], scratch: Path) -> None:
    kill_until_gone(lambda: _processes(seen, scratch))


def _processes(seen: Collection[psutil.Process], scratch: Path) -> set[psutil.Process]:
    """An orphan that no census saw has still inherited the TMPDIR, which is this command's alone."""
    found = set(seen)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get("TMPDIR") == str(scratch):
                found.add(process)
    return set(filter(is_alive, found))


def _is_mapped(path: Path) -> bool:
    """Then it is some other program's, since the command's own processes have ended."""
    for pid in psutil.pids():
        with suppress(OSError):
            if f" {path.stat().st_ino} " in Path(f"/proc/{pid}/maps").read_text():
                return True
    return not path.exists()
