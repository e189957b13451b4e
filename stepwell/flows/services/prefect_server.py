"""Finds the Prefect server to use, or starts one. Imports no Prefect, so that it can start first."""

import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from stepwell.configs.secrets import redact
from stepwell.errors import RunFailed
from stepwell.flows.home import PREFECT_PORT, Servers, home, host_folder, last_servers, running_servers
from stepwell.flows.services import prefect_settings
from stepwell.flows.services.guard import LOOPBACK
from stepwell.flows.services.prefect_database import Database
from stepwell.flows.services.prefect_settings import ConfiguredServer
from stepwell.processes.supervisor import Service

REPORT = "database.json"
"""The file in an embedded server's scratch folder in which it says which database it has opened."""
_PATIENCE_S = (30, 60, 120)


@dataclass(frozen=True)
class PrefectApi:
    url: str
    is_ours: bool = False
    """Whether stepwell runs the server. Then `auth` applies, and not the user's own credentials."""
    auth: str | None = None
    service: Service | None = None
    """The server's process, if this process started it."""
    scratch: Path | None = None
    """A folder that lasts as long as `service`."""
    configured: ConfiguredServer | None = None
    """What the user's settings name. For a server of ours, that is the address of `stepwell up`."""

    def describe(self) -> str:
        """One line for the terminal that says which server this is, and what was wrong with its database."""
        if not self.is_ours:
            return f"Prefect: {redact(self.url)}" + (f", from {self.configured.source}" if self.configured else "")
        if not (database := self.database()):
            return f"Prefect: {self.url.removesuffix('/api')}, the server of `stepwell up`"
        skipped = self.configured
        unused = f", as nothing usable answers at {redact(skipped.url)}, from {skipped.source}" if skipped else ""
        if database.is_temporary:
            return f"Prefect: embedded{unused}. It won't keep this run's page, because {database.news}"
        return f"Prefect: embedded{unused}. {database.news or '`stepwell up` shows its runs.'}"

    def database(self) -> Database | None:
        """Waits for the server's report on its database. None unless this process started the server."""
        if not (self.service and self.scratch):
            return None
        self.service.wait_until((self.scratch / REPORT).exists)
        return Database.model_validate_json((self.scratch / REPORT).read_bytes())

    def forget_database(self) -> None:
        """Deletes the report, so that `database` waits for that of the server's next start."""
        if self.scratch:
            (self.scratch / REPORT).unlink(missing_ok=True)

    def wait(self) -> None:
        if self.service:
            self.service.wait_until(self.answers)

    def wait_or_restart(self) -> None:
        """Like `wait`, but replaces a server that dies or hangs as it starts. Each new one gets longer."""
        if self.service:
            for patience_s in _PATIENCE_S:
                with suppress(RunFailed):
                    return self.service.wait_until(self.answers, patience_s)
                self.restart()
        return self.wait()

    def answers(self) -> bool:
        return is_healthy(f"{self.url}/health")

    def restart(self) -> None:
        assert self.service
        self.forget_database()
        self.service.restart()


def is_healthy(url: str) -> bool:
    try:
        parts = httpx.URL(url)
        is_remote = parts.host not in LOOPBACK
        # Loading the certificates costs many times what a request does, and this is polled.
        return (
            httpx.get(url, timeout=5, trust_env=is_remote, verify=is_remote or parts.scheme != "http").status_code < 500
        )
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


def address_of(host: str, port: int) -> str:
    """The URL at which this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_command(name: str, host: str, port: int) -> list[str]:
    return [sys.executable, "-P", "-m", "stepwell.flows.services.serve", name, host, str(port)]


def external_server(configured: ConfiguredServer | None, port_of_up: int | None = None) -> PrefectApi | None:
    """The user's own server, checked. None if the settings name no server, or the address of `stepwell up`."""
    if not configured or _is_address_of_up(configured.url, port_of_up):
        return None
    prefect_settings.check(configured)
    return PrefectApi(configured.url, configured=configured)


def _is_address_of_up(url: str, port_of_up: int | None) -> bool:
    """Either `stepwell up` is at `url`, or it usually is, and no server of the user's has taken its place."""
    address, up = _http_address(url), running_servers()
    if address and address == _http_address(up.prefect) and _is_reachable(up):
        return True
    usual = (_http_address(last_servers().prefect), ("localhost", PREFECT_PORT), ("localhost", port_of_up))
    if not address or address not in usual:
        return False
    try:
        socket.create_connection((httpx.URL(url).host, address[1]), timeout=5).close()
    except OSError:
        return True
    return False


def _http_address(url: str | None) -> tuple[str, int] | None:
    """Host and port, with one name for all the ways to say "this host"."""
    with suppress(httpx.InvalidURL):
        if (parts := httpx.URL(url or "")).scheme == "http":
            return "localhost" if parts.host in (*LOOPBACK, "0.0.0.0") else parts.host, parts.port or 80
    return None


def _is_reachable(up: Servers) -> bool:
    """Another host's loopback address leads to some other program here, which must get neither run nor password."""
    address = _http_address(up.prefect)
    return address is not None and (up.are_on_this_host or address[0] != "localhost")


def _server_of_up() -> PrefectApi | None:
    """The server of `stepwell up`, if it is reachable and can read its database."""
    if _is_reachable(up := running_servers()):
        user, _, password = (up.auth or "").partition(":")
        with suppress(httpx.HTTPError):
            count = f"{up.prefect}/api/flows/count"
            if httpx.post(count, auth=(user, password), timeout=10, trust_env=False).is_success:
                return PrefectApi(f"{up.prefect}/api", True, up.auth)
    return None


@contextmanager
def prefect_api() -> Iterator[PrefectApi]:
    """The user's own server, that of `stepwell up`, or a private one, which may still be starting: call `wait`."""
    configured = prefect_settings.configured_server()
    if running := external_server(configured) or _server_of_up():
        yield running
    else:
        auth = f"stepwell:{secrets.token_hex(16)}"
        with reserved_port() as port, start_server("127.0.0.1", port, auth, private=True) as api:
            yield replace(api, configured=configured)


@contextmanager
def reserved_port() -> Iterator[int]:
    """A loopback port that a server can listen on, and that the kernel gives to no one else, such as a starting Ray."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def start_server(host: str, port: int, auth: str | None, *, private: bool) -> Iterator[PrefectApi]:
    """Starts an embedded server. A `private` one serves a single command, and has no UI and no scheduler."""
    folder, address, scratch = home("prefect"), address_of(host, port), home("scratch") / secrets.token_hex(8)
    env = {name: value for name, value in os.environ.items() if not name.upper().startswith("PREFECT_")} | {
        "STEPWELL_HOME": str(home()),
        "STEPWELL_SCRATCH": str(scratch),
        "STEPWELL_PRIVATE_SERVER": "1" if private else "",
        "PREFECT_HOME": str(folder),
        "PREFECT_LOGGING_CONFIG_PATH": str(folder / "logging.yml"),
        "PREFECT_PROFILES_PATH": str(scratch / "no-profiles.toml"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": address,
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # `prefect_app` has done that, under a lock
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # or it writes to ~/.prefect, whatever its home
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        # One at a time, recording task runs costs three times as much, and the server falls behind.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "2",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        **({"PREFECT_SERVER_API_AUTH_STRING": auth} if auth else {}),
    }
    command, log = server_command("prefect", host, port), host_folder("logs") / "prefect.log"
    with Service("Prefect's server", command, env, log, grace_s=4, scratch=scratch) as service:
        yield PrefectApi(f"{address}/api", True, auth, service, scratch)
