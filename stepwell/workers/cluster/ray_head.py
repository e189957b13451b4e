"""A private one-node Ray cluster and its fork server, as a program: `python -m stepwell.workers.cluster.ray_head DIR`.

It writes the addresses of its GCS and raylet to DIR/address. It ends when any part of Ray does, and its supervisor then
ends the rest.
"""

import itertools
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from stepwell.workers.cluster.fork_server import client_command, serve

_POLL_S, _POLLS_PER_QUESTION, _POLLS_FROZEN = 0.25, 20, 8


def _main(folder: Path) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    import ray

    from stepwell.workers.cluster.ray_private import head_is_whole, set_process_title, start_minimal_head

    if not (server := os.fork()):  # before Ray starts a thread
        set_process_title(serve.__module__)
        serve(folder / "forks")
        return
    start_minimal_head(folder, client_command(folder / "forks"))
    raylet = "{NodeManagerAddress}:{NodeManagerPort}".format(**ray.nodes()[0])
    (folder / "starting").write_text(f"{ray.get_runtime_context().gcs_address} {raylet}")
    (folder / "starting").rename(folder / "address")
    frozen = 0
    for poll in itertools.count():
        time.sleep(_POLL_S)
        # The GCS gives up on a frozen raylet, for which the driver and the workers would wait for ever.
        if not head_is_whole() or (poll % _POLLS_PER_QUESTION == 0 and not ray.nodes()[0]["Alive"]):
            os._exit(1)
        if (frozen := frozen + 1 if _is_frozen(server) else 0) == _POLLS_FROZEN:  # each new worker would wait for it
            os.kill(server, signal.SIGKILL)
        if _was_killed(server):
            command = [sys.executable, "-P", "-m", serve.__module__, str(folder / "forks")]
            server = os.posix_spawn(sys.executable, command, os.environ)


def _is_frozen(pid: int) -> bool:
    with suppress(ChildProcessError):
        return bool(os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def _was_killed(pid: int) -> bool:
    """A server that failed by itself would only fail again."""
    with suppress(ChildProcessError):
        ended, status = os.waitpid(pid, os.WNOHANG)
        return bool(ended) and os.waitstatus_to_exitcode(status) == -signal.SIGKILL
    return False


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
