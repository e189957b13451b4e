"""Prefect deployments of our flows.

A deployment also belongs to the user, who edits it in the UI. So it carries a record of what we last registered, and
registering again changes only what has changed on our side since then: a three-way merge.
"""

import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.events.filters import EventFilter
from prefect.exceptions import ObjectNotFound
from prefect.utilities.callables import ParameterSchema
from pydantic import BaseModel

from stepwell.configs import form
from stepwell.configs.recipe import Recipe
from stepwell.configs.schedule import ScheduleConfig
from stepwell.configs.secrets import redact
from stepwell.flows.home import home
from stepwell.records import files

TERMINAL = "terminal"
_SLUG = "recipe"
_RECORD = "x-stepwell"
_ABSENT: Any = object()


class Registration(BaseModel, frozen=True):
    """What we last registered. It is kept in the parameter schema, which the UI does not let anyone edit."""

    description: str
    name: str | None = None
    """The recipe's name. The terminal's deployments have no recipe."""
    settings: dict[str, Any] = {}
    schedule: ScheduleConfig = ScheduleConfig()
    owner: str | None = None
    """The id of the `STEPWELL_HOME` whose `stepwell up` serves it, since several may share a server."""
    paused_by_up: bool = False

    @classmethod
    def stored_in(cls, deployment: DeploymentResponse) -> Self | None:
        schema = deployment.parameter_openapi_schema or {}
        return cls(**schema[_RECORD], settings=form.settings_in(schema)) if _RECORD in schema else None

    def added_to(self, schema: dict[str, Any]) -> dict[str, Any]:
        return schema | {_RECORD: self.model_dump(mode="json", exclude={"settings"})}


_OF_TERMINAL = Registration(description="Runs that were started from a terminal or from Python.")


@dataclass(frozen=True)
class Deployment:
    flow: Flow[..., Any]
    registration: Registration
    file: Path | None = None
    """For a flow of the user's, the file that defines it."""

    @property
    def name(self) -> str:
        return self.registration.name or TERMINAL

    @property
    def full_name(self) -> str:
        return f"{self.flow.name}/{self.name}"


def terminal_deployment(flow: Flow[..., Any]) -> Deployment:
    return Deployment(flow, _OF_TERMINAL)


def recipe_deployment(flow: Flow[..., Any], recipe: Recipe, owner: str) -> Deployment:
    """A deployment whose run form opens with the recipe's settings."""
    sources = ", ".join(f"`{each.train}`" for each in recipe.data.datasets)
    registration = Registration(
        description=redact(f"Trains `{recipe.policy.model_name}` on {sources}."),
        name=recipe.name,
        settings=form.as_shown(recipe.public()),
        schedule=recipe.schedule,
        owner=owner,
    )
    return Deployment(flow, registration)


def add_run_form(deployment: RunnerDeployment) -> RunnerDeployment:
    """Adds our run form to a deployment that the user's program made. Only a private attribute holds its schema."""
    config = deployment.parameters.get("config")
    if isinstance(config, Recipe):
        config = config.model_dump(mode="json")
    settings = form.as_shown(config) if isinstance(config, dict) else {}
    if settings:
        deployment.parameters = deployment.parameters | {"config": settings}
    schema = form.with_form(deployment._parameter_openapi_schema.model_dump(), settings)
    deployment._parameter_openapi_schema = ParameterSchema(**schema)
    return deployment


def register(deployment: Deployment) -> UUID:
    flow, new = deployment.flow, deployment.registration
    schema = flow.parameters.model_dump_for_openapi()
    if deployment.file:
        # Prefect copies the folder `path` into the runner's working directory, unless it is that directory.
        schema, entrypoint, path = new.added_to(schema), f"{deployment.file}:{flow.fn.__name__}", "."
    else:
        # By module path, so that the flow loads wherever stepwell is installed, and no code is copied.
        schema = new.added_to(form.with_form(schema, new.settings))
        entrypoint, path = f"{flow.fn.__module__}.{flow.fn.__name__}", None
    with get_client(sync_client=True) as client:
        try:
            stored = client.read_deployment_by_name(deployment.full_name)
        except ObjectNotFound:
            return client.create_deployment(
                client.create_flow(flow),
                deployment.name,
                description=new.description,
                parameters={"config": new.settings} if new.settings else {},
                schedules=[_to_create(new.schedule)] if new.schedule.cron else [],
                entrypoint=entrypoint,
                path=path,
                parameter_openapi_schema=schema,
                enforce_parameter_schema=True,
            )
        if stored.parameter_openapi_schema == schema:
            return stored.id
        old = _last_registration(client, stored)
        _merge_schedules(client, stored, old, new)
        changes: dict[str, Any] = {"paused": False} if old.paused_by_up else {}
        if new.description != old.description and stored.description in (old.description, None):
            changes["description"] = new.description
        if new.settings:
            settings = _merge(old.settings, new.settings, form.as_shown(stored.parameters.get("config") or {}))
            changes["parameters"] = stored.parameters | {"config": settings}
        # Last, and in one request with the record: if this process dies before it, the next one merges again.
        update = DeploymentUpdate(**changes, entrypoint=entrypoint, parameter_openapi_schema=schema)
        client.update_deployment(stored.id, update)
        return stored.id


def pause_schedules(client: SyncPrefectClient, stored: DeploymentResponse) -> None:
    """Pauses a deployment and drops its overdue runs. It records that `up` paused it, so that `register` resumes it."""
    schema = stored.parameter_openapi_schema or {}
    is_users_own = _RECORD not in schema and form.settings_in(schema)  # duplicated in the UI, or made by a program
    if stored.paused or not stored.schedules or is_users_own:
        return
    if _RECORD in schema:
        noted = schema | {_RECORD: schema[_RECORD] | {"paused_by_up": True}}
        client.update_deployment(stored.id, DeploymentUpdate(paused=True, parameter_openapi_schema=noted))
    # The client's own `pause_deployment` only sets the flag.
    client.request("POST", "/deployments/{id}/pause_deployment", path_params={"id": stored.id})


def resume_schedules(client: SyncPrefectClient, stored: DeploymentResponse) -> None:
    """Undoes `pause_schedules`, for a deployment that `up` does not register again."""
    schema = stored.parameter_openapi_schema or {}
    if schema.get(_RECORD, {}).get("paused_by_up"):
        noted = schema | {_RECORD: schema[_RECORD] | {"paused_by_up": False}}
        client.update_deployment(stored.id, DeploymentUpdate(paused=False, parameter_openapi_schema=noted))


def id_of_home() -> str:
    """Identifies this STEPWELL_HOME. It is random, because two homes may share a path, and one may span hosts."""
    file = home("up") / "id"
    if not file.exists():
        files.replace(file, uuid.uuid4().hex.encode())
    return file.read_text(errors="replace")


def _last_registration(client: SyncPrefectClient, stored: DeploymentResponse) -> Registration:
    """The stored record, or a reconstruction for a deployment of stepwell 0.1.0, which kept none.

    That release wrote the whole recipe at each start of `up`, and paused the deployment at each end.
    """
    if registration := Registration.stored_in(stored):
        return registration
    if stored.name == TERMINAL:
        return _OF_TERMINAL
    config = _config_before_edits(client, stored)
    schedule = (config or stored.parameters.get("config") or {}).get("schedule") or {}
    is_generated = re.fullmatch(r"Trains `.*` on `.*`\.", stored.description or "")
    return Registration(
        description=is_generated[0] if is_generated else "",
        name=stored.name,
        settings=form.as_shown(config),
        schedule=ScheduleConfig.model_construct(**schedule),
        paused_by_up=stored.paused,
    )


def _config_before_edits(client: SyncPrefectClient, stored: DeploymentResponse) -> dict[str, Any]:
    """The deployment's `config` as `up` last wrote it, from Prefect's events. Empty if those have expired."""
    names = ["prefect.deployment.created", "prefect.deployment.updated"]
    wanted = EventFilter(event={"name": names}, resource={"id": [f"prefect.deployment.{stored.id}"]}, order="DESC")
    parameters = stored.parameters
    for event in client.read_events(wanted, limit=50).events:
        updates = event.payload.get("updates", {})
        if event.event.endswith("created") or updates.get("paused", {}).get("to") is False:
            return dict(parameters.get("config") or {})
        parameters = updates.get("parameters", {}).get("from", parameters)
    return {}


def _merge(old: Any, new: Any, stored: Any) -> Any:
    """A setting that the recipe has changed takes the recipe's value. Any other keeps the one that is stored."""
    if isinstance(new, dict) and isinstance(stored, dict):
        before = old if isinstance(old, dict) else {}
        values = {key: _merge(*(each.get(key, _ABSENT) for each in (before, new, stored))) for key in new | stored}
        return {key: value for key, value in values.items() if value is not _ABSENT}
    return stored if new == old else new


def _merge_schedules(
    client: SyncPrefectClient, stored: DeploymentResponse, old: Registration, new: Registration
) -> None:
    for each in stored.schedules:
        # To change one setting for a schedule, the UI copies the whole recipe into it.
        config = (each.parameters or {}).get("config")
        if old.settings and isinstance(config, dict) and config.keys() >= old.settings.keys():
            merged = _merge(old.settings, new.settings, form.as_shown(config))
            if merged != config:
                client.update_deployment_schedule(stored.id, each.id, parameters=each.parameters | {"config": merged})
    ours = next((each for each in stored.schedules if each.slug == _SLUG), None)
    if not ours and not Registration.stored_in(stored):  # stepwell 0.1.0 gave it no slug
        ours = next((each for each in stored.schedules if not each.slug and _is(each, old.schedule)), None)
        if ours:
            client.update_deployment_schedule(stored.id, ours.id, slug=_SLUG)
    if new.schedule == old.schedule:
        return
    if not new.schedule.cron:
        if ours and _is(ours, old.schedule):
            client.delete_deployment_schedule(stored.id, ours.id)
    elif ours:
        client.update_deployment_schedule(stored.id, ours.id, schedule=_to_create(new.schedule).schedule)
    else:
        client.create_deployment_schedules(stored.id, [_to_create(new.schedule)])


def _is(stored: DeploymentSchedule, schedule: ScheduleConfig) -> bool:
    rule = stored.schedule
    return isinstance(rule, CronSchedule) and (rule.cron, rule.timezone) == (schedule.cron, schedule.timezone)


def _to_create(schedule: ScheduleConfig) -> DeploymentScheduleCreate:
    return DeploymentScheduleCreate(
        schedule=CronSchedule(cron=str(schedule.cron), timezone=schedule.timezone), active=True, slug=_SLUG
    )
