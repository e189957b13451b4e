"""Prefect deployments of our flows."""

from typing import Any, cast
from uuid import UUID

from prefect import Flow, get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from stepwell.configs.recipe import Recipe

TERMINAL = "terminal"


def terminal_deployment(flow: Flow[..., Any]) -> RunnerDeployment:
    return _deployment(flow, TERMINAL, description="Runs that were started from a terminal or from Python.")


def recipe_deployment(flow: Flow[..., Any], recipe: Recipe) -> RunnerDeployment:
    """The run form opens with the recipe's settings."""
    schedule = recipe.schedule
    sources = ", ".join(f"`{each.train}`" for each in recipe.data.datasets)
    return _deployment(
        flow,
        recipe.name,
        description=f"Trains `{recipe.policy.model_name}` on {sources}.",
        parameters={"config": recipe.public()},
        schedules=[Cron(schedule.cron, timezone=schedule.timezone)] if schedule.cron else [],
        paused=False,
    )


def register(deployment: RunnerDeployment) -> UUID:
    deployment_id = cast(UUID, deployment.apply())
    if not deployment.schedules:  # Prefect would keep one that the recipe no longer has
        with get_client(sync_client=True) as client:
            for schedule in client.read_deployment_schedules(deployment_id):
                client.delete_deployment_schedule(deployment_id, schedule.id)
    return deployment_id


def _deployment(flow: Flow[..., Any], name: str, **options: Any) -> RunnerDeployment:
    # By module path, so that the flow loads wherever stepwell is installed, and no code is copied.
    deployment = RunnerDeployment.from_flow(flow, name, entrypoint_type=EntrypointType.MODULE_PATH, **options)
    deployment.name = name  # which Prefect cuts at its last dot
    return deployment
