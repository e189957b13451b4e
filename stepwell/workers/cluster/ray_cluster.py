"""Finds or starts the Ray cluster, and connects the driver to it."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from stepwell.configs.operations import ClusterConfig
from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import redact
from stepwell.errors import BadInput
from stepwell.processes.supervisor import Service
from stepwell.workers.cluster.hardware import Hardware
from stepwell.workers.cluster.ray_gcs import check_port_open, connecting, disconnected

_ANY_CLUSTER = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # or Ray uploads the current folder under `uv run`
_PRIVATE_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # drawn once, as Ray keeps its token for the life of the process
    # Otherwise Ray's processes write their titles over their environment, which is how a lease finds orphans.
    "SPT_NOENV": "1",
    "RAY_worker_niceness": "0",
    # Otherwise freed shared memory stays taken for up to a second, and the next write needs new pages.
    "RAY_free_objects_period_milliseconds": "0",
    "RAY_free_objects_batch_size": "1",
}


class RayCluster:
    """Entering starts a private cluster in the background, unless the user has one."""

    def __init__(self, settings: ClusterConfig) -> None:
        self._address = settings.address or os.environ.get("RAY_ADDRESS")
        self._already_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._has_connected = False
        self._head: tuple[Service, Path] | None = None
        self._cleanup = ExitStack()

    @property
    def is_private(self) -> bool:
        return self._address in (None, "", "local") and not self._already_connected

    def __enter__(self) -> Self:
        os.environ.update(_ANY_CLUSTER)
        if self.is_private:
            os.environ.update(_PRIVATE_CLUSTER)
            # Ray puts sockets here, whose paths may not be longer than about 100 bytes.
            short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
            folder = Path(tempfile.mkdtemp(prefix="stepwell-", dir=short))
            command = [sys.executable, "-P", "-m", "stepwell.workers.cluster.ray_head", str(folder)]
            head = Service("Ray", command, os.environ, folder / "head.log", grace_s=0, scratch=folder)
            self._head = self._cleanup.enter_context(head), folder / "address"
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def connect(self) -> None:
        import ray

        from stepwell.workers.cluster.ray_private import init_options

        if self._already_connected or self._has_connected:
            return
        address, options = str(self._address), init_options(is_private=self.is_private)
        if self._head:
            head, address_file = self._head
            head.wait_until(address_file.exists)
            address = address_file.read_text()
        self._cleanup.callback(disconnected)
        self._cleanup.callback(ray.shutdown)
        try:
            if address.startswith("ray://"):
                raise ValueError("Ray Client is not supported; run on a node of the cluster, with its HOST:PORT")
            check_port_open(address)
            with _keeping_sigterm_handler(), connecting(redact(address), is_private=self.is_private):
                ray.init(address, log_to_driver=False, logging_level=logging.WARNING, **options)
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            reinstall = "Start the cluster from the environment that stepwell is in, or install its versions here"
            raise _cannot_join(address, cause, reinstall if "mismatch" in cause else "Check the cluster") from None
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise _cannot_join(address, str(error).strip().partition("\n")[0], "Start it") from None
        self._has_connected = True

    def has_gpus(self) -> bool | None:
        """Whether the user's cluster has any. None for a private one, which is this machine and need not be up yet."""
        if self.is_private:
            return None
        self.connect()
        from stepwell.workers.cluster.ray_placement import node_gpus

        return any(node_gpus(is_private=False))

    def hardware(self, recipe: Recipe) -> Hardware:
        self.connect()
        from stepwell.workers.cluster.ray_placement import find_hardware

        return find_hardware(recipe, is_private=self.is_private)


def _cannot_join(address: str, cause: str, remedy: str) -> BadInput:
    return BadInput(
        f"can't join the Ray cluster at {redact(address)}: {cause}\n"
        f"{remedy}, or unset cluster.address and RAY_ADDRESS to use a private one."
    )


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs its own SIGTERM handler. This puts the program's back."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
