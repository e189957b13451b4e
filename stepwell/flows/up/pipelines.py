"""Deployments of the user's own flows. `stepwell up` serves all that were registered from its STEPWELL_HOME."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import xxhash
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound

from stepwell.configs.schedule import ScheduleConfig
from stepwell.configs.secrets import redact
from stepwell.errors import BadInput
from stepwell.flows.deployments import Deployment, Registration, id_of_home, pause_schedules, register
from stepwell.flows.home import home
from stepwell.records import files, lock


def deploy_pipeline(
    flow: Flow[..., Any], schedule: ScheduleConfig | None = None, parameters: dict[str, Any] | None = None
) -> DeploymentResponse:
    """The deployment keeps its schedule and its parameters, unless new ones are given."""
    file, owner = Path(inspect.getfile(flow.fn)).resolve(), id_of_home()
    if file.suffix != ".py" or not file.is_file() or not flow.fn.__qualname__.isidentifier():
        raise BadInput(f"Retry could not load the flow {flow.name}. Define it at the top level of a .py file.")
    # Another copy of the file is another deployment, or Retry would run the code of whichever ran last.
    name = f"{file.stem}-{xxhash.xxh3_64_hexdigest(f'{owner} {file}'.encode())[:4]}"
    with get_client(sync_client=True) as client:
        with suppress(ObjectNotFound):
            before = Registration.stored_in(client.read_deployment_by_name(f"{flow.name}/{name}"))
            schedule = schedule or (before.schedule if before else None)
        description = f"Runs the flow in `{file}`."
        registration = Registration(
            description=description, name=name, schedule=schedule or ScheduleConfig(), owner=owner
        )
        deployment = Deployment(flow, registration, file)
        deployment_id = register(deployment)
        if parameters is not None:
            client.update_deployment(deployment_id, DeploymentUpdate(parameters=redact(parameters)))
        files.replace(home("pipelines") / str(deployment_id), deployment.full_name.encode())
        stored = client.read_deployment(deployment_id)
        if not is_up():
            pause_schedules(client, stored)
        return stored


def is_up() -> bool:
    return lock.is_held(home() / "up.lock")


def pipeline_names() -> dict[UUID, str]:
    """Each as FLOW/DEPLOYMENT. Some may be on another server, or deleted."""
    found = {}
    for file in home("pipelines").iterdir():
        with suppress(OSError, ValueError):
            found[UUID(file.name)] = file.read_text()
    return found


def stored_pipelines(client: SyncPrefectClient) -> Iterator[DeploymentResponse]:
    for deployment_id in pipeline_names():
        with suppress(ObjectNotFound):
            yield client.read_deployment(deployment_id)
