"""Registers the deployments that `stepwell up` serves."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

from prefect import get_client

from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import redact
from stepwell.errors import RunFailed
from stepwell.flows.deployments import recipe_deployment, register, terminal_deployment
from stepwell.flows.evaluate import evaluate
from stepwell.flows.prefect_client import UNREACHABLE, impatient
from stepwell.flows.services.prefect_server import PrefectApi
from stepwell.flows.sweep import sweep
from stepwell.flows.train import train


def deploy(recipes: Sequence[Recipe], api: PrefectApi, stack: ExitStack) -> list[str]:
    """Schedules are paused again when `stack` closes: with no runner, their runs would only pile up."""

    def pause() -> None:
        with suppress(*UNREACHABLE), impatient(), get_client(sync_client=True) as client:
            for each in ids[: len(recipes)]:
                client.pause_deployment(each)

    deployments = [recipe_deployment(train, recipe) for recipe in recipes]
    deployments += [terminal_deployment(train), terminal_deployment(evaluate), terminal_deployment(sweep)]
    try:
        ids = [register(deployment) for deployment in deployments]
    except UNREACHABLE as error:
        raise RunFailed(f"Prefect at {redact(api.url)} did not take the deployments: {redact(str(error))}") from None
    stack.callback(pause)
    return [deployment.full_name for deployment in deployments]
