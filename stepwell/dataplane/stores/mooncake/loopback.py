"""Ties Mooncake's listening sockets to the loopback device.

A client binds its two ports to all interfaces, and has no setting for that: its host name and `MC_TCP_BIND_ADDRESS`
only choose the address that it advertises. Linux can restrict a socket to one device while it is already listening.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stepwell.configs.operations import DataPlaneConfig

_LOOPBACK_INDEX = 1
"""Linux gives the loopback device this index in every network namespace."""
_RISK = (
    "Whoever reaches its ports can read and change rollouts and weights, so use it only on a network that you trust."
)


def open_ports_warning(data_plane: DataPlaneConfig, nodes: int) -> str | None:
    """None if nothing of Mooncake's can be reached from another machine."""
    if data_plane.backend != "mooncake":
        return None
    settings = data_plane.mooncake
    if nodes > 1 or settings.master or settings.protocol == "rdma":
        cause = "on several nodes" if nodes > 1 else "with your own master" if settings.master else "over RDMA"
        return f"Mooncake is open to the network {cause}, without authentication. {_RISK}"
    if not _can_tie():
        return (
            "Mooncake listens on all network interfaces, without authentication. It has no setting for that, and this "
            f"kernel does not let stepwell tie its ports to loopback, as Linux 5.7 and later do. {_RISK}"
        )
    return None


@contextmanager
def listening_on_loopback(address: str) -> Iterator[None]:
    """If `address` is loopback, ties to it each socket that this process begins to listen on at all interfaces.

    That happens on leaving. Connections that came from elsewhere until then are cut.
    """
    if not (is_loopback(address) and _can_tie()):
        yield
        return
    before = {inode for inode, _ in _sockets()}
    try:
        yield
    finally:
        ports = set()
        for inode, each in _sockets():
            if inode not in before and (port := _open_port(each)):
                _tie(each)
                ports.add(port)
        for _, each in _sockets():
            with suppress(OSError):  # it has no peer
                if each.getsockname()[1] in ports and not is_loopback(each.getpeername()[0]):
                    each.shutdown(socket.SHUT_RDWR)


def _tie(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, socket.if_indextoname(_LOOPBACK_INDEX).encode())


def _can_tie() -> bool:
    try:
        with socket.socket() as probe:
            _tie(probe)
    except OSError:
        return False
    return True


def _open_port(each: socket.socket) -> int | None:
    """The socket's port, if it listens on all interfaces."""
    with suppress(OSError):  # another thread has closed it
        host, port = each.getsockname()[:2]
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and ipaddress.ip_address(host).is_unspecified:
            return int(port)
    return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:  # a host's name
        return False


def _sockets() -> Iterator[tuple[int, socket.socket]]:
    """This process's IP sockets, each with its inode. Each is borrowed until the next is asked for."""
    for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        try:
            inode = os.fstat(descriptor).st_ino
            # With SOCK_NONBLOCK, Python leaves the descriptor's flags alone even if a default timeout is set.
            each = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        except OSError:  # not a socket, or closed by now
            continue
        try:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                yield inode, each
        finally:
            each.detach()
