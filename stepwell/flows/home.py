"""`STEPWELL_HOME`: the embedded databases, and where a running `stepwell up` says that it is."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from stepwell.configs.paths import user_path
from stepwell.errors import BadInput
from stepwell.records import files, lock
from stepwell.records.tracking.server import TrackingServer

PREFECT_PORT, MLFLOW_PORT = 4200, 5000


def home(*subfolder: str) -> Path:
    folder = user_path(os.environ.get("STEPWELL_HOME") or "~/.stepwell").absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.joinpath(*subfolder).mkdir(exist_ok=True)
    except OSError as error:
        raise BadInput(f"can't create {folder}: {error.strerror}. Set STEPWELL_HOME to a writable folder.") from None
    return folder.joinpath(*subfolder)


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
    format: int = 1


def running_servers() -> Servers:
    with suppress(OSError, ValueError, TypeError):
        if lock.is_held(home() / "up.lock"):
            return Servers(**json.loads((home("up") / "servers.json").read_bytes()))
    return Servers()


@contextmanager
def being_up() -> Iterator[None]:
    """Admits one `stepwell up` per home."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.holding(home() / "up.lock"))
        except lock.Taken:
            at = f" at {address}" if (address := running_servers().prefect) else ""
            raise BadInput(f"`stepwell up` is already running{at}. Stop it, or set another STEPWELL_HOME.") from None
        announce(Servers())
        yield
        announce(Servers())


def announce(servers: Servers) -> None:
    home("up").chmod(0o700)  # the file may hold a password
    files.replace(home("up") / "servers.json", json.dumps(asdict(servers)).encode())
