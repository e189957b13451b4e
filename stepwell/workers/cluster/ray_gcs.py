"""The driver's connection to Ray: calls to its GCS (global control store) with a timeout, and the loss of the cluster.

Once the GCS is gone, Ray's own calls block without letting signals through, and after a minute Ray ends the whole
process without a word. So that minute is lifted, and the calls are made from a thread that can be left behind.
"""

import faulthandler
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from stepwell.errors import LAST_WORDS, RunFailed
from stepwell.processes.environment import temporary_environment
from stepwell.workers.cluster.runtime import ClusterLost

P = ParamSpec("P")
T = TypeVar("T")

_RECONNECT_TIMEOUT = "RAY_gcs_rpc_server_reconnect_timeout_s"
_NEVER_S = 10**6
_TICKS_PER_S = 4
STARTS = 3
"""How often in a row a cluster may be lost as it starts."""


@dataclass
class Connection:
    address: str = ""
    is_private: bool = False
    """Nothing restarts a private cluster's GCS. A user's cluster may restart its own."""
    timeout_s: float = 60
    reconnect: Callable[[float], None] | None = None
    """Replaces this connection within so many seconds. None if the user's program made it."""
    lost: str | None = None
    """The cause, once the cluster is given up. Nothing that was made through this connection may be used then."""

    def lose(self, cause: str) -> ClusterLost:
        self.lost = self.lost or cause
        return ClusterLost(self.lost)

    def give_up_if_down(self) -> None:
        """For a run that is ending, and has no reason to wait for the GCS to come back."""
        if not self.lost and refuses_connections(self.address):
            self.lose(f"Ray's GCS at {self.address} is down")

    def replace(self, patience_s: float) -> None:
        if not self.reconnect:
            raise RunFailed(f"{self.lost}. Start the cluster, and call ray.init again.")
        self.reconnect(patience_s)


_connection = Connection()
"""Global, because Ray has one connection per process."""


def connection() -> Connection:
    return _connection


@contextmanager
def connecting(reconnect: Callable[[float], None], *, is_private: bool) -> Iterator[None]:
    """Wraps `ray.init`: lifts Ray's reconnect timeout, and makes its value the timeout of `ask_gcs`."""
    import ray

    global _connection
    timeout_s = int(os.environ.get(_RECONNECT_TIMEOUT) or Connection.timeout_s)
    # Ray ends a process whose raylet is dead. Without this pid, it takes any child of process 1 for such a one.
    with temporary_environment({_RECONNECT_TIMEOUT: str(_NEVER_S), "RAY_RAYLET_PID": str(os.getpid())}):
        yield
    _connection = Connection(ray.get_runtime_context().gcs_address, is_private, timeout_s, reconnect)


@contextmanager
def ending_if_stuck(timeout_s: float) -> Iterator[None]:
    """Wraps `ray.init`, which waits for ever if it loses the GCS halfway, deaf to signals and holding Ray's locks."""
    message = "error: the run's own Ray cluster died while the driver joined it. Run the same command to go on."
    explaining = threading.Timer(timeout_s, LAST_WORDS.critical, [message])
    with Path(os.devnull).open("w") as nowhere:
        explaining.start()
        faulthandler.dump_traceback_later(timeout_s + 1, exit=True, file=nowhere)  # which needs no GIL
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            explaining.cancel()


def disconnected() -> None:
    global _connection
    _connection = Connection()


def ask_gcs(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Raises `ClusterLost` if the GCS doesn't answer, and from then on at once."""
    from ray.exceptions import AuthenticationError, RpcError

    own, answer = _connection, Future[T]()
    gcs = f"Ray's GCS at {own.address}" if own.address else "Ray's GCS"

    def ask() -> None:
        try:
            answer.set_result(call(*args, **kwargs))
        except BaseException as error:
            answer.set_exception(error)

    if own.lost:
        raise ClusterLost(own.lost)
    threading.Thread(target=ask, daemon=True).start()
    for _ in range(int(own.timeout_s * _TICKS_PER_S)):  # in ticks, which don't pass while the machine is suspended
        if wait([answer], 1 / _TICKS_PER_S).done:
            if isinstance(answer.exception(), AuthenticationError | RpcError):
                raise own.lose(f"{gcs} was restarted, and no longer knows this run")
            return answer.result()
        if own.is_private and refuses_connections(own.address):
            raise own.lose("the run's own Ray cluster died")
    raise own.lose(f"{gcs} has not answered for {own.timeout_s:g} s")


def despite_lost_clusters(call: Callable[[], T], patience_s: float) -> T:
    """For start-up, which no step's retries cover."""
    for _ in range(STARTS - 1):
        try:
            return call()
        except ClusterLost:
            _connection.replace(patience_s)
    try:
        return call()
    except ClusterLost as error:
        raise RunFailed(f"Ray was lost {STARTS} times in a row: {error}.") from None


def check_port_open(address: str) -> None:
    """Raises `OSError` if nothing listens at HOST:PORT. Ray tries for minutes before it says so."""
    host, _, port = address.rpartition(":")
    if port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def answers(address: str) -> bool:
    """Whether a gRPC server runs at HOST:PORT. It speaks first, whereas the kernel accepts for a frozen one too."""
    host, _, port = address.rpartition(":")
    with suppress(OSError), socket.create_connection((host, int(port)), timeout=10) as server:
        return bool(server.recv(1))
    return False


def refuses_connections(address: str) -> bool:
    try:
        check_port_open(address)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
