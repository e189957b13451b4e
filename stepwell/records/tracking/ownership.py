"""Which MLflow run is a folder's own. A copy of a run folder has the same run id, and must not take the original's."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwell.errors import StepwellError
from stepwell.records.identity import last_start
from stepwell.records.journal import Journal

if TYPE_CHECKING:
    from mlflow import MlflowClient

ID_TAG, FOLDER_TAG, START_TAG = "stepwell.run_id", "stepwell.run_dir", "stepwell.start"
_HOST_TAG, _INODE_TAG = "stepwell.host", "stepwell.run_dir_inode"
_IN_EVERY_COMMIT = "timing/train/total_step_time"


def owner_tags(journal: Journal) -> dict[str, str]:
    """A folder keeps its inode number when it is renamed, and has the same on all hosts that mount it."""
    return {
        ID_TAG: journal.header().run_id,
        FOLDER_TAG: str(journal.folder),
        _HOST_TAG: socket.gethostname(),
        _INODE_TAG: str(journal.folder.stat().st_ino),
        START_TAG: f"{journal.starts.last_number()} {last_start(journal).time}",
    }


def own_run(client: "MlflowClient", runs: list[Any], journal: Journal) -> Any:
    """Of the MLflow runs that this journal names by id or link, the one that it may continue, if any."""
    here, ids = owner_tags(journal), {run.info.run_id for run in runs}
    linked = [link.id for link in journal.mlflow_links.all_intact() if link.id in ids]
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
    # In the very same folder, a start or a commit that differs was damaged, and is made again.
    is_same_folder = _matches(run, here, FOLDER_TAG, _HOST_TAG, _INODE_TAG)
    if (number := _start_number(run)) and not is_same_folder:
        start = journal.starts.intact(number)
        if not start or run.data.tags[START_TAG] != f"{number} {start.time}":
            return False
    points = {(point.step, point.timestamp) for point in client.get_metric_history(run.info.run_id, _IN_EVERY_COMMIT)}
    if not points:
        return True
    step, stamp = max(points)
    if (commit := journal.commits.intact(step)) and (step, int(commit.time * 1000)) in points:
        return True
    seal = journal.seals.intact(step)
    return is_same_folder and seal is not None and int(seal.time * 1000) <= stamp


def _is_held_elsewhere(run: Any, journal: Journal) -> bool:
    named = Journal(Path(run.data.tags.get(FOLDER_TAG, journal.folder)))
    try:
        if not named.is_a_run() or named.folder.samefile(journal.folder):
            return False
        return named.header().run_id in (journal.header().run_id, run.data.tags.get(ID_TAG))
    except (OSError, StepwellError):  # it is there, but we may not read it or it is damaged
        return True
