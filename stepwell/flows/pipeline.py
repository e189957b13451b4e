"""What a flow of several stages needs of stepwell: a folder that outlasts Retry and kills, and its turn to run."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from prefect import get_client, get_run_logger
from prefect.context import FlowRunContext
from prefect.exceptions import Abort
from prefect.states import Cancelled

from stepwell.configs.paths import user_path
from stepwell.errors import BadInput
from stepwell.flows.home import runs_folder
from stepwell.flows.reporting.ending import reporting_final_state, skipped
from stepwell.flows.retry import folder_record, new_folder, this_flow_run
from stepwell.flows.run_queue import Skipped
from stepwell.flows.stage import terminal
from stepwell.flows.train import queued_if_deployed
from stepwell.records import files, lock

named_folder: ContextVar[str | None] = ContextVar("named_folder", default=None)
"""The terminal's `--run-dir`."""
_UNFINISHED = "unfinished.json"
"""The file in a pipeline's folder that names the call which began it. It is removed when that call completes."""


@contextmanager
def pipeline_folder() -> Iterator[Path]:
    """A folder for the run folders of this flow run's stages. Put the whole body of the flow inside the `with`.

    Retry gets the same folder. So does a call from a terminal, if the last one with these parameters did not complete.
    A run from the UI or a schedule gets a new folder, after it has waited for this machine's other runs.
    """
    if not ((context := FlowRunContext.get()) and context.flow):
        raise BadInput("stepwell.pipeline_folder() works only inside a Prefect flow. Put @flow on its caller.")
    name = "".join(c if c.isalnum() or c in "._-" else "-" for c in context.flow.name)
    with ExitStack() as stack:
        if not terminal.get():  # where `run_in_process` does both
            stack.enter_context(reporting_final_state())
            _wait_for_turn(stack)
        with get_client(sync_client=True) as client:  # in a terminal, only the server has the parameters
            call = json.dumps(client.read_flow_run(this_flow_run().id).parameters, sort_keys=True).encode()
        folder = _choose(name, call)
        stack.enter_context(_locked(folder))
        files.replace(folder / _UNFINISHED, call)
        files.replace(folder_record(), bytes(folder))
        get_run_logger().info("Pipeline folder: %s", folder)
        yield folder
        (folder / _UNFINISHED).unlink(missing_ok=True)


def _wait_for_turn(stack: ExitStack) -> None:
    try:
        stack.enter_context(queued_if_deployed())
    except Skipped:
        state = skipped()  # which only the flow's own function could return
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(this_flow_run().id, Cancelled(name=state.name, message=state.message), force=True)
        raise Abort(state.message) from None


def _choose(name: str, call: bytes) -> Path:
    if folder_record().exists():
        if not (folder := Path(folder_record().read_text())).is_dir():
            raise BadInput(f"{folder} is gone, so Retry can't go on with it. Move it back, or start a new run.")
        return folder
    if given := named_folder.get():
        return user_path(given).resolve()
    if not terminal.get() and this_flow_run().deployment_id:
        return new_folder(name)
    runs = runs_folder().absolute()
    suffixes = (folder.name.removeprefix(f"{name}-") for folder in runs.glob(f"{name}-*"))
    numbers = sorted((int(suffix) for suffix in suffixes if suffix.isdecimal()), reverse=True)
    for folder in (runs / f"{name}-{number}" for number in numbers):
        with suppress(OSError):
            if (folder / _UNFINISHED).read_bytes() == call:
                get_run_logger().info("Going on with an unfinished run. For a new one, delete it or pass --run-dir.")
                return folder
    return runs / f"{name}-{max(numbers, default=0) + 1}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if (folder / "run.json").exists():
        raise BadInput(f"{folder} is one run's folder, and a pipeline needs one for its own. Choose another --run-dir.")
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.holding(folder / lock.LOCK))
        except lock.Taken:
            raise BadInput(f"{folder} is in use by another process. Stop that, or choose another --run-dir.") from None
        except OSError as error:
            raise BadInput(f"can't use {folder}: {error.strerror}. Choose another --run-dir.") from None
        yield
