"""The addresses at which workers reach each other."""

import ipaddress
import socket

import psutil

from stepwell.errors import RunFailed

LOOPBACK = "127.0.0.1"


def reachable_address(preferred: str) -> str:
    """An address of this machine that other machines can use: `preferred`, unless that is a local one."""
    for address in (preferred, *_interfaces()):
        try:
            parsed = ipaddress.ip_address(address)
        except ValueError:  # a host's name
            address = socket.gethostbyname(address)
            parsed = ipaddress.ip_address(address)
        if not (parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified):
            return address
    raise RunFailed(
        f"{socket.gethostname()} has only loopback and link-local addresses, which other nodes can't reach. "
        "Give it a routable one, and name that with `ray start --node-ip-address`."
    )


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def _interfaces() -> dict[str, str]:
    """The interface of each of this machine's addresses, IPv4 first."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        each.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == family and name in up
    }
