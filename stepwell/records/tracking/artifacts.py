"""A run's large files in MLflow: hard links in a local store, uploads to a remote one."""

from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlparse

from stepwell.records import files
from stepwell.records.checkpoints import Checkpoints
from stepwell.records.journal import Journal

if TYPE_CHECKING:
    from mlflow import MlflowClient

_TAG = "stepwell.checkpoint."
"""Followed by a checkpoint's name. The tag is set last, so it marks a whole copy, and says of which."""


def mirror_checkpoints(client: "MlflowClient", run: Any, journal: Journal) -> None:
    """What the run folder prunes, MLflow drops too."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    checkpoints, run_id = Checkpoints(journal.folder), run.info.run_id
    held = {key.removeprefix(_TAG): value for key, value in run.data.tags.items() if key.startswith(_TAG)}
    folders = {folder.name: folder for folder in map(checkpoints.folder, reversed(checkpoints.steps()))}
    for name, folder in folders.items():
        try:
            if held.get(name) != (edition := str(folder.stat().st_mtime_ns)):
                put_folder(client, run, folder, f"checkpoints/{name}")
                client.set_tag(run_id, _TAG + name, edition)
        except Exception:
            if folder.exists():  # otherwise it was pruned meanwhile
                raise
    for each in client.list_artifacts(run_id, "checkpoints"):
        if (name := Path(each.path).name) not in folders:
            get_artifact_repository(run.info.artifact_uri, client.tracking_uri).delete_artifacts(each.path)
            if name in held:
                client.delete_tag(run_id, _TAG + name)


def put_folder(client: "MlflowClient", run: Any, folder: Path, name: str) -> None:
    if root := local_path(run.info.artifact_uri):
        with files.new_folder(root / name) as copy:
            files.link_tree(folder, copy)
    else:
        client.log_artifacts(run.info.run_id, str(folder), name)


def local_path(uri: str) -> Path | None:
    address = urlparse(uri)
    return Path(unquote(address.path)) if address.scheme == "file" else None if address.scheme else Path(uri)
