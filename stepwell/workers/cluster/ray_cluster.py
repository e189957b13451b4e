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
from stepwell.configs.secrets import redact
from stepwell.errors import BadInput
from stepwell.processes.supervisor import Service
from stepwell.workers.cluster.ray_gcs import connecting, disconnected, knock

# Ray keeps the token for the life of the process.
_ANY_CLUSTER = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # or, under `uv run`, it uploads the current folder
_PRIVATE_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # Or Ray's processes write their titles over their environment, by which a lease finds those that are orphaned.
    "SPT_NOENV": "1",
    "RAY_worker_niceness": "0",
    # Or freed shared memory stays taken for up to a second, and the next write needs new pages.
    "RAY_free_objects_period_milliseconds": "0",
    "RAY_free_objects_batch_size": "1",
}


class RayCluster:
    """Entering starts a private cluster in the background, unless the user has one."""

    def __init__(self, settings: ClusterConfig) -> None:
        self._address = settings.address or os.environ.get("RAY_ADDRESS")
        self._already_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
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

        if self._already_connected:
            return
        _override_constants(self.is_private)
        if self._head:
            head, address_file = self._head
            head.wait_until(address_file.exists)
            address, options = address_file.read_text(), {"_node_ip_address": "127.0.0.1"}
        else:
            address, options = str(self._address), {}
        self._cleanup.callback(disconnected)
        self._cleanup.callback(ray.shutdown)
        try:
            if address.startswith("ray://"):
                raise ValueError("Ray Client is not supported; run on a node of the cluster, with its HOST:PORT")
            knock(address)
            with _keeping_sigterm_handler(), connecting(redact(address), is_private=self.is_private):
                ray.init(address, log_to_driver=False, logging_level=logging.WARNING, **options)  # type: ignore[arg-type]
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            remedy = "Start the cluster from the environment that stepwell is in, or install its versions here"
            raise BadInput(
                f"can't join the Ray cluster at {redact(address)}: {cause}\n"
                f"{remedy if 'mismatch' in cause else 'Check the cluster'}, "
                "or unset cluster.address and RAY_ADDRESS to use a private one."
            ) from None
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise BadInput(
                f"can't join the Ray cluster at {redact(address)}: {cause}\n"
                "Start it, or unset cluster.address and RAY_ADDRESS to use a private one."
            ) from None


def _override_constants(is_private: bool) -> None:
    """Ray reads two of our variables on import, and the program or a library may have imported it already."""
    from ray._private import ray_constants

    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    if is_private:
        ray_constants.ENABLE_RAY_CLUSTER = False


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
