"""A killed driver can't end its MLflow run. So each driver leaves a marker file, under a lock that ends with it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from stepwell.errors import StepwellError
from stepwell.records import files, lock
from stepwell.records.journal import Journal
from stepwell.records.tracking.ownership import START_TAG, owner_tags
from stepwell.records.tracking.runs import STATE_TAG, end_run
from stepwell.records.tracking.server import TrackingServer, suppress_error_code


class _Marker(BaseModel, frozen=True):
    address: str
    run_id: str
    run_dir: str
    start: str


@contextmanager
def holding_marker(folder: Path, server: TrackingServer, run_id: str, journal: Journal) -> Iterator[Path]:
    """Yields the marker's file. Delete it once the MLflow run has ended."""
    file, start = folder / f"{uuid.uuid4().hex}.json", owner_tags(journal)[START_TAG]
    marker = _Marker(address=server.address, run_id=run_id, run_dir=str(journal.folder), start=start)
    with lock.holding(file.with_suffix(".lock")):
        files.replace(file, marker.model_dump_json().encode())
        yield file
    file.with_suffix(".lock").unlink(missing_ok=True)


def stale_markers(folder: Path, server: TrackingServer) -> list[Path]:
    """The markers whose drivers are gone. Only this server's, since the environment's credentials are for no other."""
    found = []
    for file in folder.glob("*.json"):
        with suppress(OSError, ValueError):
            if _read(file).address == server.address and not lock.is_held(file.with_suffix(".lock")):
                found.append(file)
    return found


def end_abandoned_run(file: Path, server: TrackingServer) -> None:
    marker, client, run = _read(file), server.connect(), None
    with suppress_error_code("RESOURCE_DOES_NOT_EXIST"):
        run = client.get_run(marker.run_id)
    is_running = run and (run.info.status, run.info.lifecycle_stage) == ("RUNNING", "active")
    if run and is_running and run.data.tags.get(START_TAG) == marker.start:  # otherwise a later driver has resumed it
        journal, end, last_seen = Journal(Path(marker.run_dir)), None, file.stat().st_mtime
        with suppress(OSError, StepwellError):
            if owner_tags(journal)[START_TAG] == marker.start:  # the driver may have ended during an outage
                end, commit = journal.ending(), journal.commits.last()
                last_seen = max(last_seen, commit.time if commit else 0)
        if end:
            end_run(client, marker.run_id, end)
        else:
            client.set_tag(marker.run_id, STATE_TAG, "failed: its driver was killed")
            client.set_terminated(marker.run_id, "KILLED", int(last_seen * 1000))
    file.with_suffix(".lock").unlink(missing_ok=True)
    file.unlink(missing_ok=True)


def _read(file: Path) -> _Marker:
    return _Marker.model_validate_json(file.read_bytes())
