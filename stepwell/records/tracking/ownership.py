"""Which MLflow run is a folder's own. A copy of a run folder has the same run id, and must not take the original's."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwell.errors import StepwellError
from stepwell.records.identity import last_start
from stepwell.records.journal import Journal

if TYPE_CHECKING:
    from mlflow import MlflowClient

FOLDER_TAG, START_TAG = "stepwell.run_dir", "stepwell.start"
_HOST_TAG, _INODE_TAG = "stepwell.host", "stepwell.run_dir_inode"
_IN_EVERY_COMMIT = "timing/train/total_step_time"


def owner_tags(journal: Journal) -> dict[str, str]:
    """A folder keeps its inode number when it is renamed, and has the same on all hosts that mount it."""
    return {
        FOLDER_TAG: str(journal.folder),
        _HOST_TAG: socket.gethostname(),
        _INODE_TAG: str(journal.folder.stat().st_ino),
        START_TAG: f"{journal.starts.last_number()} {last_start(journal).time}",
    }


def own_run(client: "MlflowClient", runs: list[Any], journal: Journal) -> Any:
    """Of the MLflow runs with this journal's run id, the one that it may continue, if any."""
    here, ids = owner_tags(journal), {run.info.run_id for run in runs}
    linked = [link.id for link in journal.mlflow_links if link.id in ids]
    left_behind = set(linked) - set(linked[-1:])
    runs = [run for run in runs if run.info.run_id not in left_behind and _shares_history(client, run, journal, here)]
    runs.sort(key=lambda run: (_was_logged_from(run, here), _start_number(run), run.info.run_id in linked))
    if not runs or _is_held_elsewhere(runs[-1], journal):
        return None
    # From this host, a folder on another can't be seen to be gone. So it counts as still there.
    return runs[-1] if _was_logged_from(runs[-1], here) or _matches(runs[-1], here, _HOST_TAG) else None


def _matches(run: Any, here: dict[str, str], *keys: str) -> bool:
    """Runs of stepwell 0.1.0 have only the folder's tag."""
    return all(run.data.tags.get(key, here[key]) == here[key] for key in keys)


def _was_logged_from(run: Any, here: dict[str, str]) -> bool:
    return run.data.tags.get(_INODE_TAG) == here[_INODE_TAG] or _matches(run, here, _HOST_TAG, FOLDER_TAG)


def _start_number(run: Any) -> int:
    return int(run.data.tags.get(START_TAG, "0").partition(" ")[0])


def _shares_history(client: "MlflowClient", run: Any, journal: Journal, here: dict[str, str]) -> bool:
    """Whether the last start and the last commit that the run was given are in this journal."""
    # In the very same folder, a start record that differs was lost and rebuilt.
    if (number := _start_number(run)) and not _matches(run, here, FOLDER_TAG, _HOST_TAG, _INODE_TAG):
        start = journal.starts.get(number)
        if not start or run.data.tags[START_TAG] != f"{number} {start.time}":
            return False
    points = {(point.step, point.timestamp) for point in client.get_metric_history(run.info.run_id, _IN_EVERY_COMMIT)}
    if not points:
        return True
    commit = journal.commits.get(max(points)[0])
    return commit is not None and (commit.step, int(commit.time * 1000)) in points


def _is_held_elsewhere(run: Any, journal: Journal) -> bool:
    named = Journal(Path(run.data.tags.get(FOLDER_TAG, journal.folder)))
    try:
        if not named.header_file.exists() or named.folder.samefile(journal.folder):
            return False
        return named.header().run_id == journal.header().run_id
    except (OSError, StepwellError):  # it is there, but we may not read it or it is damaged
        return True
