"""What a command has left behind: processes, shared memory and scratch files."""

import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.soak.victims import describe, is_alive
from stepwell.processes.leases import kill_until_gone
from stepwell.records.files import PARTIAL

_SHARED_MEMORY = Path("/dev/shm")
_KEPT = ("stepwell-leases-", "torchinductor_")
"""Folders that all of a user's commands share. They stay, but must be empty."""


class Leftovers:
    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp"))
        """The command's TMPDIR. Ray's sockets would go to /tmp itself if it were longer."""
        self._seen, self._mapped = set[psutil.Process](), set[Path]()
        self._older = set(_SHARED_MEMORY.iterdir())

    def note(self, processes: Collection[psutil.Process]) -> None:
        """Shared memory counts as the command's if one of its processes maps it, since other programs make some too."""
        self._seen.update(processes)
        if new := set(_SHARED_MEMORY.iterdir()) - self._older - self._mapped:
            inodes = set().union(*map(_shared_inodes, processes))
            for path in new:
                with suppress(OSError):
                    self._mapped |= {path} if path.stat().st_ino in inodes else set()

    def find(self, home: Path, run_dir: Path, grace_s: float = 10) -> list[str]:
        deadline = time.monotonic() + grace_s
        while (processes := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        files = [*home.glob("scratch/*"), *home.glob(f"artifacts/**/{PARTIAL}*"), *run_dir.rglob(f"{PARTIAL}*")]
        for top in self.scratch.iterdir():
            files += top.iterdir() if top.name.startswith(_KEPT) else [top]
        return [
            *(f"process left: {describe(process)}" for process in processes),
            *(f"shared memory left: {path}" for path in self._mapped if path.exists()),
            *(f"scratch left: {path}" for path in files),
        ]

    def clear(self) -> None:
        kill_until_gone(self._processes)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _processes(self) -> set[psutil.Process]:
        """An orphan that was never seen has still inherited the TMPDIR, which is this command's alone."""
        found = set(self._seen)
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get("TMPDIR") == str(self.scratch):
                    found.add(process)
        return set(filter(is_alive, found))


def _shared_inodes(process: psutil.Process) -> set[int]:
    """By inode, because a semaphore is mapped under another name than the one that it keeps."""
    with suppress(OSError):
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        return {int(line.split()[4]) for line in lines if f" {_SHARED_MEMORY}/" in line}
    return set()
