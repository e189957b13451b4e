"""Clears up the processes and scratch folders of a stepwell command that died together with its supervisors.

Whoever owns such things holds a lease: a locked file on this machine. Processes started under a lease carry its
random id in their environment, so no process of anyone else's is ever taken for one of ours.
"""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from stepwell.errors import BadInput
from stepwell.records import lock


@dataclass(frozen=True)
class Lease:
    file: Path
    """The file's name ends with the owner's process id. Its one line names the scratch folder, or is empty."""

    @property
    def marker(self) -> str:
        """The environment variable of the lease's processes."""
        return f"STEPWELL_LEASE_{self.file.name}"

    def is_abandoned(self) -> bool:
        """Whether the owner's pid and lock are both gone. Pids differ between containers, and locks between mounts."""
        with suppress(psutil.NoSuchProcess, ValueError):
            if psutil.Process(int(self.file.name.rpartition("_")[2])).status() != psutil.STATUS_ZOMBIE:
                return False
        return not lock.is_held(self.file, shared=True)

    def end_processes(self) -> int:
        """Kills the lease's processes, and returns how many there were."""
        return kill_until_gone(self._processes)

    def remove(self) -> None:
        """Removes the scratch folder and the lease's file."""
        with suppress(FileNotFoundError):
            # A line that a full disk has cut short would name a folder above ours.
            if (line := self.file.read_bytes()).endswith(b"\n") and (scratch := os.fsdecode(line[:-1])):
                shutil.rmtree(scratch, ignore_errors=True)
            self.file.unlink()

    def _processes(self) -> set[psutil.Process]:
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if self.marker in process.environ():  # a child may have another environment, and goes with its parent
                    found |= {process, *process.children(recursive=True)}
        return found


def kill_until_gone(find: Callable[[], Collection[psutil.Process]]) -> int:
    """Looks again after each round, since a process may fork as it is killed. Returns how many were killed."""
    killed: set[int] = set()
    for _ in range(100):
        if not (processes := find()):
            break
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
                killed.add(process.pid)
        time.sleep(0.03)
    return len(killed)


@contextmanager
def leased(scratch: Path | None = None) -> Iterator[Lease]:
    """Removes `scratch` at the end. If this process is killed, the next command does."""
    clear_leftovers()
    lease = Lease(_leases() / f"{uuid.uuid4().hex}_{os.getpid()}")
    lease.file.write_bytes(os.fsencode(scratch or "") + b"\n")
    with lock.holding(lease.file, shared=True):
        try:
            yield lease
        finally:
            lease.remove()
            clear_leftovers()  # such as a lease that one of this lease's processes held


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with leased(folder):
        yield folder


def clear_leftovers() -> int:
    """Kills the processes and removes the folder of every abandoned lease. Returns the number of processes."""
    ended = 0
    for lease in map(Lease, _leases().iterdir()):
        with suppress(lock.Taken, FileNotFoundError):
            # A run that a dead command started must not end itself.
            if lease.marker not in os.environ and lease.is_abandoned():
                with lock.holding(lease.file):
                    ended += lease.end_processes()
                    lease.remove()
    return ended


def _leases() -> Path:
    # The temporary folder may be one that several machines share.
    folder = Path(tempfile.gettempdir(), f"stepwell-leases-{os.getuid()}-{os.uname().nodename}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise BadInput(f"{folder} is not this user's alone. Remove it, or set TMPDIR to another folder.")
    return folder
