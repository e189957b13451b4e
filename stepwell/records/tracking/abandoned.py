"""A killed driver can't end its MLflow run. So each driver leaves a note, under a lock that ends with it."""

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


class _Note(BaseModel, frozen=True):
    address: str
    run_id: str
    run_dir: str
    start: str


@contextmanager
def leaving_a_note(folder: Path, server: TrackingServer, run_id: str, journal: Journal) -> Iterator[Path]:
    """Yields the note's file. Delete it once the MLflow run has ended."""
    file, start = folder / f"{uuid.uuid4().hex}.json", owner_tags(journal)[START_TAG]
    note = _Note(address=server.address, run_id=run_id, run_dir=str(journal.folder), start=start)
    with lock.holding(file.with_suffix(".lock")):
        files.replace(file, note.model_dump_json().encode())
        yield file
    file.with_suffix(".lock").unlink(missing_ok=True)


def abandoned_notes(folder: Path, server: TrackingServer) -> list[Path]:
    """Those of runs on this server only: the environment's credentials are meant for no other."""
    found = []
    for file in folder.glob("*.json"):
        with suppress(OSError, ValueError):
            if _read(file).address == server.address and not lock.is_held(file.with_suffix(".lock")):
                found.append(file)
    return found


def end_abandoned_run(file: Path, server: TrackingServer) -> None:
    note, client, run = _read(file), server.connect(), None
    with suppress_error_code("RESOURCE_DOES_NOT_EXIST"):
        run = client.get_run(note.run_id)
    is_running = run and (run.info.status, run.info.lifecycle_stage) == ("RUNNING", "active")
    if run and is_running and run.data.tags.get(START_TAG) == note.start:  # otherwise a later driver has resumed it
        journal, end, last_seen = Journal(Path(note.run_dir)), None, file.stat().st_mtime
        with suppress(OSError, StepwellError):
            if owner_tags(journal)[START_TAG] == note.start:  # the driver may have ended during an outage
                end, commit = journal.ending(), journal.commits.last()
                last_seen = max(last_seen, commit.time if commit else 0)
        if end:
            end_run(client, note.run_id, end)
        else:
            client.set_tag(note.run_id, STATE_TAG, "failed: its driver was killed")
            client.set_terminated(note.run_id, "KILLED", int(last_seen * 1000))
    file.with_suffix(".lock").unlink(missing_ok=True)
    file.unlink(missing_ok=True)


def _read(file: Path) -> _Note:
    return _Note.model_validate_json(file.read_bytes())
