"""Retry starts a flow run again from the top. It must find the folders that the earlier attempts trained in."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from stepwell.configs.paths import user_path
from stepwell.errors import BadInput
from stepwell.flows.home import home, runs_folder
from stepwell.records import files

_is_parent_retried = ContextVar("is_parent_retried", default=False)


def this_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def is_retry() -> bool:
    return this_flow_run().run_count > 1 or _is_parent_retried.get()


@contextmanager
def passing_retry_on() -> Iterator[None]:
    """When its parent is retried, a failed subflow starts as a new flow run, which can't tell by itself."""
    token = _is_parent_retried.set(is_retry())
    try:
        yield
    finally:
        _is_parent_retried.reset(token)


def has_trained_before() -> bool:
    """Whether this is a Retry of a run that had a folder. One that was skipped, cancelled or refused may have none."""
    return is_retry() and _has_trained(this_flow_run().id)


def folder_record() -> Path:
    """The file that names this flow run's folder."""
    return home("folders") / str(this_flow_run().id)


def new_folder(name: str) -> Path:
    run = this_flow_run()
    return runs_folder().absolute() / f"{name}-{run.expected_start_time:%Y%m%d}-{run.id.hex[-6:]}"


def folder_of_flow_run(name: str) -> Path | None:
    """A deployed flow run's folder: new at first, and the same on Retry, whatever the runner's directory is by then."""
    if not this_flow_run().deployment_id:
        return None
    if not (record := folder_record()).exists():
        files.replace(record, bytes(new_folder(name)))
    return Path(record.read_text())


def refuse_lost_run(folder: Path, *, has_trained: bool = False) -> None:
    if _is_gone(folder) and (has_trained or has_trained_before()):
        raise BadInput(
            f"{folder} no longer holds this run, so Retry can't go on with it. Move the folder back and Retry again, "
            "or go on where it is now with `stepwell resume NEW_FOLDER`. If it was deleted, start a new run."
        )


def refuse_lost_sweep(folder: Path, run_dirs: list[Path]) -> None:
    if not is_retry():
        return
    with get_client(sync_client=True) as client:
        for run_dir in filter(_is_gone, run_dirs):
            its_own = FlowRunFilter(parent_flow_run_id={"any_": [this_flow_run().id]}, name={"any_": [run_dir.name]})
            subflows = client.read_flow_runs(flow_run_filter=its_own)
            if any((each.state and each.state.is_completed()) or _has_trained(each.id) for each in subflows):
                raise BadInput(
                    f"{run_dir} no longer holds its run, so Retry can't go on with the sweep. Move the folder back and "
                    "Retry again, or repeat the `stepwell sweep` command with `--run-dir NEW_FOLDER` if all of it has "
                    f"moved. With `--run-dir {shlex.quote(str(folder))}`, it trains the missing runs from step 1."
                )


def _is_gone(folder: Path) -> bool:
    """Whether nothing of the run is left. A folder that is only damaged is for `claim_folder` to explain."""
    return not any((user_path(folder) / name).exists() for name in ("run.json", "journal"))


def _has_trained(flow_run_id: UUID) -> bool:
    """Asks Prefect, because Retry may start on another machine. A run reports its progress once it has a folder."""
    own = {"any_": [flow_run_id]}
    with get_client(sync_client=True) as client:
        return bool(
            client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id=own, key={"any_": ["progress"]}), limit=1)
            or client.read_task_runs(task_run_filter=TaskRunFilter(flow_run_id=own), limit=1)
        )
