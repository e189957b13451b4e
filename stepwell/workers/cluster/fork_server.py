"""A node's spare process: `python -m stepwell.workers.cluster.fork_server SOCKET`.

It imports the libraries once, and every worker is a fork of it. So a worker of any role, or a whole group of ranks,
starts in a fraction of a second, and they share the libraries' memory. It has no threads and leaves CUDA alone.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from stepwell.imports import scan_transformers_once
from stepwell.processes.environment import temporary_environment
from stepwell.processes.supervisor import Service
from stepwell.startup import tune_torch

_PRELOADED = (
    "ray._private.workers.default_worker",
    "stepwell.workers.cluster.ray_runtime",
    "stepwell.workers.actors.store",
    "stepwell.workers.actors.scorer",
    "stepwell.workers.actors.extension",
    "stepwell.workers.actors.generator",
    "stepwell.workers.actors.teacher",
    "stepwell.workers.training.torch.backend",
    "stepwell.workers.rollout.transformers.backend",
)
"""Not vLLM or Megatron, which read settings on import, or patch torch."""
_CUDA_ERROR_NOT_INITIALIZED = 3


def client_command(address: Path) -> list[str]:
    """Python's arguments that, put before a script and its own, have the server at `address` run it."""
    return [str(Path(__file__).with_name("fork_client.py")), str(address)]


def socket_folder() -> Path:
    """A new folder of this user's alone. A socket's path may not be longer than about 100 bytes."""
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    return Path(tempfile.mkdtemp(prefix="stepwell-", dir=short))


class ForkServerHost:
    """Keeps a server on a node of the user's cluster, from an actor there. It ends with that, and so do its forks."""

    def __init__(self) -> None:
        folder, self._cleanup = socket_folder(), ExitStack()
        self._address = folder / "forks"
        command = [sys.executable, "-P", "-m", __name__, str(self._address)]
        service = Service("The fork server", command, os.environ, folder / "forks.log", grace_s=0, scratch=folder)
        self._service = self._cleanup.enter_context(service)

    def python_command(self) -> list[str]:
        """What stands in for `python` on this node."""
        self._service.restart_if_ended()
        self._service.wait_until(self._address.exists)
        return [sys.executable, *client_command(self._address)]


def serve(address: Path) -> None:
    """Returns only in a fork, once its script has ended."""
    with socket.socket(socket.AF_UNIX) as listener:
        for file in (address, ready := address.with_suffix(".ready")):
            file.unlink(missing_ok=True)
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)  # clients wait here during the imports
        _preload()
        ready.touch()
        if _has_started_cuda():
            print("An import started CUDA, which no fork could use. Workers import the libraries themselves.")
            while True:
                listener.accept()[0].close()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the forks
        while True:
            connection = listener.accept()[0]
            with suppress(OSError):  # the client then starts the worker itself
                if os.fork() == 0:
                    break
            connection.close()
    _become(connection)


def _preload() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as Ray does in its workers; each later sets torch's own number
    tune_torch()
    scan_transformers_once()
    gc.disable()
    with temporary_environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):  # asking for a GPU then starts no CUDA
        for name in _PRELOADED:
            importlib.import_module(name)
    gc.freeze()  # a collection would write to every object, and so give each fork its own copy
    gc.enable()


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _become(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's whole group with it
    with connection:
        streams = socket.recv_fds(connection, 1, 3)[1]
        try:
            connection.sendall(b".")
            command, environment, folder = json.load(connection.makefile())
        except (OSError, ValueError):  # the client has given up
            os._exit(0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.modules["numpy"].random.seed()  # Python's own generator is seeded anew by the fork
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
