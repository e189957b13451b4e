"""Calls to Ray's GCS (its global control store), with a timeout.

Once the GCS is gone, Ray's own calls block without letting signals through, and after a minute Ray ends the whole
process without a word. So that minute is lifted, and the calls are made from a thread that can be left behind.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from stepwell.errors import RunFailed
from stepwell.processes.environment import temporary_environment

P = ParamSpec("P")
T = TypeVar("T")

_RECONNECT_TIMEOUT = "RAY_gcs_rpc_server_reconnect_timeout_s"
_NEVER_S = 10**6


class ClusterLost(RunFailed):
    pass


@dataclass
class _Connection:
    address: str = ""
    is_private: bool = False
    """Nothing restarts a private cluster's GCS. A user's cluster may restart its own."""
    timeout_s: int = 60
    lost: str | None = None
    """The error message, once the GCS has stopped answering."""


_connection = _Connection()
"""Global, because Ray has one connection per process."""


@contextmanager
def connecting(address: str, *, is_private: bool) -> Iterator[None]:
    """Wraps `ray.init`: lifts Ray's reconnect timeout, and makes its value the timeout of `ask_gcs`."""
    global _connection
    _connection = _Connection(address, is_private, int(os.environ.get(_RECONNECT_TIMEOUT) or _Connection.timeout_s))
    with temporary_environment({_RECONNECT_TIMEOUT: str(_NEVER_S)}):
        yield


def disconnected() -> None:
    global _connection
    _connection = _Connection()


def ask_gcs(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Raises `ClusterLost` if the GCS doesn't answer, and from then on at once."""
    connection, answer = _connection, Future[T]()

    def ask() -> None:
        try:
            answer.set_result(call(*args, **kwargs))
        except BaseException as error:
            answer.set_exception(error)

    if not connection.lost:
        threading.Thread(target=ask, daemon=True).start()
        for _ in range(connection.timeout_s):  # in ticks, which don't pass while the machine is suspended
            if wait([answer], 1).done:
                return answer.result()
            if connection.is_private and _refuses_connections(connection.address):
                connection.lost = "this run's own Ray cluster died: its GCS was killed, or ran out of memory."
                break
        else:
            at = f" at {connection.address}" if connection.address else ""
            remedy = "" if connection.is_private else " Start the cluster again."
            connection.lost = f"Ray's GCS{at} has not answered for {connection.timeout_s} s.{remedy}"
    raise ClusterLost(connection.lost)


def check_port_open(address: str) -> None:
    """Raises `OSError` if nothing listens at HOST:PORT. Ray tries for minutes before it says so."""
    host, _, port = address.rpartition(":")
    if port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def _refuses_connections(address: str) -> bool:
    try:
        check_port_open(address)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
