"""`STEPWELL_HOME`: the embedded databases, and where a running `stepwell up` says that it is.

Several hosts may share one home. Its locks then hold across them, but its loopback addresses don't.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from urllib.parse import quote

from stepwell.configs.paths import user_path
from stepwell.errors import BadInput
from stepwell.records import files, lock
from stepwell.records.tracking.server import TrackingServer

PREFECT_PORT, MLFLOW_PORT = 4200, 5000


def home(*subfolder: str) -> Path:
    folder = user_path(os.environ.get("STEPWELL_HOME") or "~/.stepwell").absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.joinpath(*subfolder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"can't create {error.filename}: {error.strerror}. Set STEPWELL_HOME to a writable folder."
        ) from None
    return folder.joinpath(*subfolder)


def host_folder(name: str) -> Path:
    """This host's own folder in `home(name)`, for what must not be shared with other hosts."""
    return home(name, quote(socket.gethostname(), safe=""))


def runs_folder() -> Path:
    return user_path(os.environ.get("STEPWELL_RUNS_DIR") or "runs")


def tracking_server() -> TrackingServer:
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    return TrackingServer(uri) if uri else TrackingServer.embedded(home())


@dataclass(frozen=True)
class Servers:
    """The addresses of the servers that `stepwell up` has started. None stands for the user's own."""

    prefect: str | None = None
    mlflow: str | None = None
    auth: str | None = None
    host: str | None = None
    """The name of the host that they run on. stepwell 0.1.0 did not record it."""
    format: int = 1

    @property
    def are_on_this_host(self) -> bool:
        return self.host in (None, socket.gethostname())


def last_servers() -> Servers:
    """The servers of the latest `stepwell up`, which may have ended. A damaged record counts as none."""
    with suppress(OSError, ValueError, TypeError):
        servers = Servers(**json.loads((home("up") / "servers.json").read_bytes()))
        if all(isinstance(each, str | None) for each in (servers.prefect, servers.mlflow, servers.auth)):
            return servers
    return Servers()


def running_servers() -> Servers:
    with suppress(OSError):
        if lock.is_held(home() / "up.lock"):
            return last_servers()
    return Servers()


@contextmanager
def holding_up_lock() -> Iterator[None]:
    """Admits one `stepwell up` per home, on whichever host."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.holding(home() / "up.lock"))
        except lock.Taken:
            other = last_servers()
            place = f" at {other.prefect}" if other.prefect else ""
            place += "" if other.are_on_this_host else f" on {other.host}"
            raise BadInput(f"`stepwell up` is already running{place}. Stop it, or set another STEPWELL_HOME.") from None
        before = last_servers()
        write_servers(Servers())
        try:
            yield
        finally:
            # The address stays, so that Prefect settings which name it are still known to mean ours.
            write_servers(Servers(prefect=last_servers().prefect or before.prefect))


def write_servers(servers: Servers) -> None:
    """Records this host's `servers`, unless the record is intact and says so already."""
    if last_servers() != (servers := replace(servers, host=socket.gethostname())):
        home("up").chmod(0o700)  # the file may hold a password
        files.replace(home("up") / "servers.json", json.dumps(asdict(servers)).encode())
