"""Finds the Prefect server to use, or starts one. Imports no Prefect, so that it can start first."""

import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
from filelock import FileLock

from stepwell.configs.secrets import redact
from stepwell.errors import BadInput
from stepwell.flows.home import home, running_servers
from stepwell.flows.services.guard import LOOPBACK
from stepwell.workers.keeper import Service


@dataclass(frozen=True)
class PrefectApi:
    url: str
    is_ours: bool = False
    """Then `auth` applies, and not the user's own credentials."""
    auth: str | None = None
    service: Service | None = None
    """If this process started it."""
    starting: FileLock | None = None

    def is_up(self) -> bool:
        return answers(f"{self.url}/health")

    def describe(self) -> str:
        """One line for the terminal that says which server this is."""
        if not self.is_ours:
            return f"Prefect: {redact(self.url)}, from PREFECT_API_URL in the environment"
        if self.service:
            return "Prefect: embedded. `stepwell up` shows its runs."
        return f"Prefect: {self.url.removesuffix('/api')}, the server of `stepwell up`"

    def wait(self) -> None:
        if self.service and self.starting:
            self.service.wait_until(self.is_up)
            self.starting.release()


def answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=5, trust_env=httpx.URL(url).host not in LOOPBACK).status_code < 500
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


def address_of(host: str, port: int) -> str:
    """As this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_command(name: str, host: str, port: int) -> list[str]:
    return [sys.executable, "-P", "-m", "stepwell.flows.services.serve", name, host, str(port)]


def users_own_server() -> PrefectApi | None:
    if not (url := os.environ.get("PREFECT_API_URL")):
        if "prefect" not in sys.modules:  # then this process is ours
            os.environ.setdefault("PREFECT_HOME", str(home("prefect")))
            # Or a background thread that outlives our settings starts a server of Prefect's own.
            os.environ["PREFECT_SERVER_ALLOW_EPHEMERAL_MODE"] = "false"
        return None
    if not (api := PrefectApi(url.rstrip("/"))).is_up():
        raise BadInput(f"no Prefect server answers at {redact(url)}. Start it, or unset PREFECT_API_URL to use ours.")
    return api


@contextmanager
def prefect_api() -> Iterator[PrefectApi]:
    """The user's own server, that of `stepwell up`, or a private one, which may still be starting: call `wait`."""
    up = running_servers()
    if own := users_own_server():
        yield own
    elif up.prefect and (shared := PrefectApi(f"{up.prefect}/api", True, up.auth)).is_up():
        yield shared
    else:
        auth = f"stepwell:{secrets.token_hex(16)}"
        with reserved_port() as port, start_server("127.0.0.1", port, auth, private=True) as api:
            yield api


@contextmanager
def reserved_port() -> Iterator[int]:
    """A loopback port that a server can listen on, and that the kernel gives to no one else, such as a starting Ray."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def start_server(host: str, port: int, auth: str | None, *, private: bool) -> Iterator[PrefectApi]:
    """A private server has no UI and no scheduler."""
    folder, address = home("prefect"), address_of(host, port)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": address,
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        # One at a time, recording task runs costs three times as much, and the server falls behind.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "2",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT__SERVER_EPHEMERAL": "1" if private else "",
        **({"PREFECT_SERVER_API_AUTH_STRING": auth} if auth else {}),
    }
    command = server_command("prefect", host, port)
    with ExitStack() as stack:
        starting = FileLock(folder / "starting.lock")  # two servers may share a database, but not migrate it
        stack.enter_context(starting)
        service = Service("Prefect's server", command, env, home("logs") / "prefect.log", grace_s=4)
        yield PrefectApi(f"{address}/api", True, auth, stack.enter_context(service), starting)
