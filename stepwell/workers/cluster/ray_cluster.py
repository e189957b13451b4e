"""Finds or starts the Ray cluster, and connects the driver to it."""

import logging
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Self

from stepwell.configs.operations import ClusterConfig, DeadlinesConfig
from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import redact
from stepwell.errors import BadInput, RunFailed
from stepwell.processes.supervisor import Service
from stepwell.workers.cluster.fork_server import socket_folder
from stepwell.workers.cluster.hardware import Hardware
from stepwell.workers.cluster.ray_gcs import (
    STARTS,
    answers,
    check_port_open,
    connecting,
    connection,
    despite_lost_clusters,
    disconnected,
    ending_if_stuck,
)

_START_S = 60
_JOIN_S = 90
"""Longer than the 40 s after which `ray.init` gives up on a GCS that it never reached."""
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
    # Without a dashboard, nothing reads these.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
}


class RayCluster:
    """Entering starts a private cluster in the background, unless the user has one."""

    def __init__(self, settings: ClusterConfig) -> None:
        self._address = settings.address or os.environ.get("RAY_ADDRESS")
        self._already_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._has_connected = False
        self._head: tuple[Service, Path] | None = None
        self._head_process, self._connection = ExitStack(), ExitStack()

    @property
    def is_private(self) -> bool:
        return self._address in (None, "", "local") and not self._already_connected

    def __enter__(self) -> Self:
        os.environ.update(_ANY_CLUSTER)
        if self.is_private:
            os.environ.update(_PRIVATE_CLUSTER)
            self._start_head()
        return self

    def __exit__(self, *_: object) -> None:
        with self._connection:
            self._head_process.close()  # first, because Ray's shutdown would wait for a frozen GCS or raylet

    def connect(self) -> None:
        """A private cluster that is lost on the way is started anew."""
        if self._already_connected or self._has_connected:
            return
        for _ in range(STARTS - 1 if self._head else 0):
            with suppress(RunFailed, BadInput):
                self._join(self._address_of_head())
                return
            self._head_process.close()
            self._start_head()
            self._connection.close()
        self._join(self._address_of_head() if self._head else str(self._address))

    def _join(self, address: str) -> None:
        import ray

        from stepwell.workers.cluster.ray_private import init_options

        self._connection.callback(disconnected)
        self._connection.callback(ray.shutdown)
        try:
            if address.startswith("ray://"):
                raise ValueError("Ray Client is not supported; run on a node of the cluster, with its HOST:PORT")
            check_port_open(address)
            with _keeping_sigterm_handler(), connecting(self._reconnect, is_private=self.is_private):
                options = init_options(is_private=self.is_private)
                with self._guarding_init() if self._head else nullcontext():
                    ray.init(address, log_to_driver=False, logging_level=logging.WARNING, **options)
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            reinstall = "Start the cluster from the environment that stepwell is in, or install its versions here"
            raise _cannot_join(address, cause, reinstall if "mismatch" in cause else "Check the cluster") from None
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise _cannot_join(address, str(error).strip().partition("\n")[0], "Start it") from None
        self._has_connected = True

    @contextmanager
    def _guarding_init(self) -> Iterator[None]:
        from stepwell.workers.cluster.ray_private import before_registering

        with ending_if_stuck(_JOIN_S), before_registering(self._address_of_head):
            yield

    def has_gpus(self) -> bool | None:
        """Whether the user's cluster has any. None for a private one, which is this machine and need not be up yet."""
        if self.is_private:
            return None
        self.connect()
        from stepwell.workers.cluster.ray_placement import node_gpus

        return any(despite_lost_clusters(partial(node_gpus, is_private=False), DeadlinesConfig().placement))

    def hardware(self, recipe: Recipe) -> Hardware:
        self.connect()
        from stepwell.workers.cluster.ray_placement import find_hardware

        find = partial(find_hardware, recipe, is_private=self.is_private)
        return despite_lost_clusters(find, recipe.recovery.deadlines.placement)

    def _start_head(self) -> None:
        folder = socket_folder()
        command = [sys.executable, "-P", "-m", "stepwell.workers.cluster.ray_head", str(folder)]
        head = Service("Ray", command, os.environ, folder / "head.log", grace_s=0, scratch=folder)
        self._head = self._head_process.enter_context(head), folder / "address"

    def _address_of_head(self) -> str:
        assert self._head
        head, file = self._head
        head.wait_until(file.exists, _START_S)
        gcs, raylet = file.read_text().split()
        # `ray.init` waits for a lost GCS for minutes, and ends this process if the raylet is frozen.
        if not (answers(gcs) and answers(raylet)):
            raise RunFailed("the run's own Ray cluster died as it started.")
        return gcs

    def _reconnect(self, patience_s: float) -> None:
        """A private cluster is started anew, once all its processes have ended. The user's is waited for."""
        cause, deadline = connection().lost, time.monotonic() + patience_s
        while True:
            self._head_process.close()  # first, because Ray's shutdown would wait for a frozen raylet
            if self.is_private:
                self._start_head()
            self._connection.close()
            self._has_connected = False
            try:
                return self.connect()
            except BadInput:
                if time.monotonic() > deadline:
                    raise RunFailed(
                        f"{cause}, and no Ray cluster was back within recovery.deadlines.placement "
                        f"({patience_s:g} s). Start the cluster again."
                    ) from None
                time.sleep(1)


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
