"""The flow of a run."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.states import Cancelled

from stepwell.configs.paths import anchor_paths
from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import redact
from stepwell.flows.claim import claim_folder
from stepwell.flows.home import home, runs_folder
from stepwell.flows.launch import catch_up_views, launch
from stepwell.flows.liveness import show_life
from stepwell.flows.loop import train_to_the_end
from stepwell.flows.reporting.page import PageLog
from stepwell.flows.session import open_run
from stepwell.flows.turns import Skipped, taking_a_turn
from stepwell.records import files
from stepwell.records.views import RunResult
from stepwell.tasks.observer import Audience, Observer


class TrainFlow(Flow[..., RunResult]):
    """Inside another flow this is a subflow. Outside of one it first provides its own services."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) if FlowRunContext.get() else _standalone(*args, **kwargs)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        public: dict[str, Any] = redact(super().serialize_parameters(parameters))
        return public


def _standalone(config: Recipe | dict[str, Any], run_dir: str | Path | None = None) -> RunResult:
    return launch(anchor_paths(Recipe.model_validate(config)), run_dir, Observer())


@TrainFlow
def train(config: Recipe, run_dir: Path | None = None) -> Any:
    """Trains a model with GRPO, and returns a `RunResult`.

    Args:
        config: The recipe.
        run_dir: Leave this empty for a new run. A folder that holds the same run goes on from there.
    """
    try:
        with deployed_run_in_turn():
            return train_in_flow(
                anchor_paths(config), run_dir or _folder_of_flow_run(config), Observer(), time.monotonic()
            )
    except Skipped:
        return Cancelled(name="Skipped", message="The schedule's previous run has not ended.")


def train_in_flow(recipe: Recipe, run_dir: str | Path | None, observer: Observer, began: float) -> RunResult:
    audience = Audience(observer)
    with claim_folder(recipe, run_dir, audience, resuming=_flow_run().run_count > 1) as claim, ExitStack() as session:
        if claim.is_complete():
            return catch_up_views(claim, audience)
        return train_to_the_end(session.enter_context(open_run(claim, audience)), session, began)


@contextmanager
def deployed_run_in_turn() -> Iterator[None]:
    """For a flow run that a runner or a worker started. A subflow is its parent's to schedule."""
    run = _flow_run()
    with ExitStack() as stack:
        if run.deployment_id:
            show_life(run.id)
            is_first_try = run.auto_scheduled and run.run_count <= 1
            stack.enter_context(taking_a_turn(run.deployment_id if is_first_try else None, PageLog()))
        yield


def _folder_of_flow_run(recipe: Recipe) -> Path | None:
    """A new one for each flow run of a deployment, and the same again on Retry, wherever the runner then is."""
    run = _flow_run()
    if not run.deployment_id:
        return None
    note = home("folders") / str(run.id)
    if not note.exists():
        folder = runs_folder().absolute() / f"{recipe.name}-{run.expected_start_time:%Y%m%d}-{run.id.hex[-6:]}"
        files.replace(note, bytes(folder))
    return Path(note.read_text())


def _flow_run() -> Any:
    context = FlowRunContext.get()
    assert context
    return context.flow_run
