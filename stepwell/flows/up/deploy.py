"""Registers the deployments that `stepwell up` serves, and pauses their schedules while it doesn't."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import count

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound

from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import redact
from stepwell.errors import RunFailed
from stepwell.flows.deployments import (
    TERMINAL,
    Registration,
    id_of_home,
    pause_schedules,
    recipe_deployment,
    register,
    resume_schedules,
    terminal_deployment,
)
from stepwell.flows.evaluate import evaluate
from stepwell.flows.home import home
from stepwell.flows.prefect_client import UNREACHABLE, short_timeouts
from stepwell.flows.services.prefect_server import PrefectApi
from stepwell.flows.sweep import sweep
from stepwell.flows.train import train
from stepwell.flows.up.pipelines import stored_pipelines

_PAGE = 100


def deploy(recipes: Sequence[Recipe], api: PrefectApi, stack: ExitStack, warn: Callable[[str], None]) -> list[str]:
    """Returns the deployments to serve: those of earlier starts too, so that their runs can be retried.

    Only the schedules of `recipes` and of pipelines start runs, and only until `stack` closes: with no runner, they
    would pile up. The runner finds the pipelines by itself.
    """
    owner = id_of_home()
    deployments = [recipe_deployment(train, recipe, owner) for recipe in recipes]
    deployments += [terminal_deployment(train), terminal_deployment(evaluate), terminal_deployment(sweep)]

    def pause() -> None:
        with suppress(*UNREACHABLE), short_timeouts(retries=1), get_client(sync_client=True) as client:
            for each in ids[: len(recipes)]:
                with suppress(ObjectNotFound):
                    pause_schedules(client, client.read_deployment(each))
            for pipeline in stored_pipelines(client):
                pause_schedules(client, pipeline)

    try:
        with get_client(sync_client=True) as client:
            names = {recipe.name for recipe in recipes}
            earlier = [each for each in _stored(client) if each.name in names or _is_ours(client, each, owner, api)]
            for each in earlier:
                registration = Registration.stored_in(each)
                if registration and registration.owner != owner and not api.is_ours:
                    warn(
                        f"{train.name}/{each.name} was registered from another STEPWELL_HOME, and now has this "
                        "recipe's settings. If it is a colleague's, give your recipe another `name`."
                    )
                was_left_running = not (registration and registration.paused_by_up)  # by an `up` that was killed
                if was_left_running or each.name in names:
                    pause_schedules(client, each)
            for each in stored_pipelines(client):
                pause_schedules(client, each)
                resume_schedules(client, client.read_deployment(each.id))
        ids = [register(deployment) for deployment in deployments]
    except UNREACHABLE as error:
        raise RunFailed(f"Prefect at {redact(api.url)} did not take the deployments: {redact(str(error))}") from None
    stack.callback(pause)
    served = [deployment.full_name for deployment in deployments] + [f"{train.name}/{each.name}" for each in earlier]
    return list(dict.fromkeys(served))


def _stored(client: SyncPrefectClient) -> Iterator[DeploymentResponse]:
    """The deployments of recipes that wait for a runner, and not for a work pool."""
    for offset in count(0, _PAGE):
        page = client.read_deployments(flow_filter=FlowFilter(name={"any_": [train.name]}), limit=_PAGE, offset=offset)
        for each in page:
            if each.entrypoint == "stepwell.flows.train.train" and not each.work_pool_name and each.name != TERMINAL:
                yield each
        if len(page) < _PAGE:
            return


def _is_ours(client: SyncPrefectClient, stored: DeploymentResponse, owner: str, api: PrefectApi) -> bool:
    """On a team's server, a deployment is ours if this home registered it or ran one of its latest runs."""
    if api.is_ours:
        return True
    if registration := Registration.stored_in(stored):
        return registration.owner == owner
    runs = client.read_flow_runs(
        deployment_filter=DeploymentFilter(id={"any_": [stored.id]}),
        flow_run_filter=FlowRunFilter(start_time={"is_null_": False}),
        sort=FlowRunSort.START_TIME_DESC,
    )
    return any((home("folders") / str(run.id)).exists() for run in runs)
