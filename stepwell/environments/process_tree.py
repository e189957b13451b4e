"""Ends a process that runs the user's code, along with all that it started."""

import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from stepwell.environments.output import OutputLimit

OUTPUT_LIMIT = OutputLimit(lines=50_000, mebibytes=64)
"""How much one call of a reward function, or one episode, may print."""


def kill_process_tree(leader: int) -> None:
    """Kills descendants that have left the leader's process group, and then the group, which holds any orphans."""
    with suppress(psutil.Error):
        for process in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) != leader:
                    process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_session(leader: int) -> None:
    """For a leader that has died, and so has no descendants any more, but has not been reaped."""
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def exit_with_parent(connection: Connection) -> None:
    """The parent's exit closes our standard input. A forked watchdog waits for that: a thread would need the GIL."""
    leader = os.getpid()
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)  # or the parent would not notice our death
    if os.fork() == 0:
        os.read(0, 1)
        kill_process_tree(leader)
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def describe_exit(code: int) -> str:
    return str(signal.strsignal(-code)) if code < 0 else f"exit status {code}"
