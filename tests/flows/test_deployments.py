"""What users change on a deployment, and what they change in its recipe, across starts of `stepwell up`."""

import asyncio
import uuid
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from prefect import Flow
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.events.filters import EventFilter
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from stepwell.configs.loader import load_recipe, merge
from stepwell.configs.recipe import Recipe
from stepwell.flows.deployments import register, terminal_deployment
from stepwell.flows.train import train
from stepwell.flows.up.deploy import deploy
from tests.project import wait_until

NIGHTLY, LATER = "schedule.cron=0 2 * * *", "schedule.cron=0 3 * * *"


class Served:
    """One recipe's deployment, which no other test shares."""

    def __init__(self, client, api):
        self.client, self.api, self.name = client, api, f"recipe-1.{uuid.uuid4().hex[:8]}"
        self.warnings = []

    def recipe(self, *overrides):
        return load_recipe("quickstart", [f"name={self.name}", *overrides])

    def start(self, *overrides):
        """Without `stop`, it is as if `up` was killed."""
        self.stack = ExitStack()
        return deploy([self.recipe(*overrides)], self.api, self.stack, self.warnings.append)

    def stop(self):
        self.stack.close()

    def restart(self, *overrides):
        self.stop()
        self.start(*overrides)

    def start_as_first_released(self, *overrides):
        def released(config: Recipe, run_dir: str | None = None):
            pass

        recipe = self.recipe(*overrides)
        deployment = RunnerDeployment.from_flow(
            Flow(released, name="train"),
            self.name,
            entrypoint_type=EntrypointType.MODULE_PATH,
            description=f"Trains `{recipe.policy.model_name}` on `{recipe.data.train}`.",
            parameters={"config": recipe.public()},
            schedules=[Cron(recipe.schedule.cron, timezone="UTC")] if recipe.schedule.cron else [],
            paused=False,
        )
        deployment.name, deployment.entrypoint = self.name, "stepwell.flows.train.train"
        self.stack = ExitStack()
        self.stack.callback(self.client.pause_deployment, deployment.apply())

    @property
    def stored(self):
        return self.client.read_deployment_by_name(f"train/{self.name}")

    @property
    def config(self):
        return Recipe(**self.stored.parameters["config"])

    @property
    def schedules(self):
        return sorted((each.schedule.cron, each.active) for each in self.stored.schedules)

    def edit(self, **changes):
        self.client.update_deployment(self.stored.id, DeploymentUpdate(**changes))

    def edit_config(self, config):
        self.edit(parameters=merge(self.stored.parameters, {"config": config}))

    def add_schedule(self, cron, **options):
        new = DeploymentScheduleCreate(schedule=CronSchedule(cron=cron), **options)
        return self.client.create_deployment_schedules(self.stored.id, [new])[0]

    def edit_schedule(self, **changes):
        (schedule,) = self.stored.schedules
        self.client.update_deployment_schedule(self.stored.id, schedule.id, **changes)


@pytest.fixture
def served(prefect, prefect_server):
    served = Served(prefect, prefect_server)
    yield served
    prefect.delete_deployment(served.stored.id)


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_users_changes_outlast_a_restart_and_the_recipes_arrive(served, is_killed):
    served.start(NIGHTLY, "extra.old=1")
    served.edit_schedule(active=False)
    added = served.add_schedule("0 5 * * *", parameters={"overrides": "grpo.seed=9"})
    served.edit(description="Mine.", tags=["team"], concurrency_limit=2)
    served.edit_config({"policy": {"optimizer": {"lr": "5e-4"}}, "grpo": {"seed": 7, "val_period": 3}})
    if not is_killed:
        served.stop()
        assert served.stored.paused
    served.start(LATER, "grpo.max_num_steps=11", "grpo.val_period=5", "policy.model_name=other/model")

    stored, config = served.stored, served.config
    assert (stored.description, stored.tags, stored.global_concurrency_limit.limit) == ("Mine.", ["team"], 2)
    assert not stored.paused and served.schedules == [("0 3 * * *", False), ("0 5 * * *", True)]
    assert {each.id: each.parameters for each in stored.schedules}[added.id] == {"overrides": "grpo.seed=9"}
    assert (config.policy.optimizer.lr, config.grpo.seed) == (5e-4, 7)
    assert (config.grpo.max_num_steps, config.grpo.val_period, config.extra) == (11, 5, {})


def test_a_deployment_that_the_user_paused_stays_paused(served):
    served.start(NIGHTLY)
    served.restart(NIGHTLY)
    served.edit(paused=True)
    served.restart(NIGHTLY, "policy.model_name=other/model")
    assert served.stored.paused and "other/model" in served.stored.description


def test_the_recipes_schedule_stays_edited_or_deleted_until_the_recipe_changes_it(served):
    served.start(NIGHTLY)
    served.edit_schedule(schedule=CronSchedule(cron="0 4 * * *"))
    served.restart(NIGHTLY)
    assert served.schedules == [("0 4 * * *", True)]
    served.client.delete_deployment_schedule(served.stored.id, served.stored.schedules[0].id)
    served.restart(NIGHTLY)
    assert served.schedules == []
    served.restart(LATER)
    served.add_schedule("0 5 * * *")
    assert served.schedules == [("0 3 * * *", True), ("0 5 * * *", True)]
    served.restart()
    assert served.schedules == [("0 5 * * *", True)]


def test_a_schedules_copy_of_the_recipe_follows_the_recipe(served):
    served.start()
    served.add_schedule("0 5 * * *", parameters=merge(served.stored.parameters, {"config": {"grpo": {"seed": "7"}}}))
    served.restart("grpo.max_num_steps=11")
    grpo = Recipe(**served.stored.schedules[0].parameters["config"]).grpo
    assert (grpo.seed, grpo.max_num_steps) == (7, 11)


def test_the_runs_that_a_killed_up_missed_are_dropped(served):
    served.start(NIGHTLY)
    span = {"start_time": (datetime.now(UTC) - timedelta(days=5)).isoformat(), "min_runs": 3, "max_runs": 3}
    served.client.request("POST", f"/deployments/{served.stored.id}/schedule", json=span)
    by_hand = served.client.create_flow_run_from_deployment(served.stored.id)

    def due():
        runs = served.client.read_flow_runs(deployment_filter=DeploymentFilter(id={"any_": [served.stored.id]}))
        return [run.id for run in runs if run.expected_start_time <= datetime.now(UTC)]

    assert len(due()) == 4
    served.start(NIGHTLY)
    assert due() == [by_hand.id]


def test_an_earlier_recipe_is_served_without_its_schedule_and_a_colleagues_is_left_alone(served, monkeypatch, tmp_path):
    served.api = replace(served.api, is_ours=False)
    served.start(NIGHTLY)
    with monkeypatch.context() as patch:
        patch.setenv("STEPWELL_HOME", str(tmp_path))
        assert (
            f"train/{served.name}" not in deploy([], served.api, ExitStack(), pytest.fail) and not served.stored.paused
        )
    assert f"train/{served.name}" in deploy([], served.api, ExitStack(), pytest.fail) and served.stored.paused
    served.start(NIGHTLY)
    assert not served.stored.paused


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_deployment_of_the_first_release_is_resumed_with_the_users_changes(served, is_killed):
    served.start_as_first_released(NIGHTLY)
    served.edit_schedule(active=False)
    served.add_schedule("0 5 * * *")
    served.edit_config({"grpo": {"seed": 7}})
    if not is_killed:
        served.stop()
    its_own = EventFilter(resource={"id": [f"prefect.deployment.{served.stored.id}"]})
    wait_until(lambda: served.client.read_events(its_own, limit=9).total >= 2, every_s=0.5)
    assert f"train/{served.name}" in deploy([], served.api, ExitStack(), pytest.fail)
    served.start(LATER, "grpo.max_num_steps=11")
    assert not served.stored.paused and served.schedules == [("0 3 * * *", False), ("0 5 * * *", True)]
    assert (served.config.grpo.seed, served.config.grpo.max_num_steps) == (7, 11)


def test_the_recipe_wins_over_a_first_release_deployment_whose_history_has_expired(served, monkeypatch):
    served.start_as_first_released("grpo.max_num_steps=9")
    served.stop()
    no_events = served.client.read_events(EventFilter(resource={"id": ["none"]}), limit=1)
    monkeypatch.setattr(type(served.client), "read_events", lambda *_, **__: no_events)
    served.start("grpo.max_num_steps=11")
    assert served.config.grpo.max_num_steps == 11 and not served.stored.paused


def test_taking_over_a_colleagues_deployment_is_said_once(served, monkeypatch, tmp_path):
    served.api = replace(served.api, is_ours=False)
    served.start()
    monkeypatch.setenv("STEPWELL_HOME", str(tmp_path))
    served.start()
    served.start()
    (warning,) = served.warnings
    assert warning.startswith(f"train/{served.name} was registered from another STEPWELL_HOME")


def test_a_terminal_run_leaves_its_deployment_as_the_user_made_it(prefect):
    def tried(config: Recipe):
        """Stands in for `train`, whose terminal deployment other tests use.

        Args:
            config: The recipe.
        """

    terminal = terminal_deployment(Flow(tried))
    deployment = register(terminal)
    prefect.create_deployment_schedules(deployment, [(CronSchedule(cron="0 5 * * *"), True)])
    changes = {"description": "Mine.", "tags": ["team"], "paused": True, "parameters": {"config": {"name": "mine"}}}
    prefect.update_deployment(deployment, DeploymentUpdate(**changes, parameter_openapi_schema={"type": "object"}))
    for _ in range(2):  # as an older version left it, and as this one does
        stored = prefect.read_deployment(register(terminal))
        assert {key: getattr(stored, key) for key in changes} == changes and len(stored.schedules) == 1


def test_a_programs_own_deployment_gets_the_form(served):
    async def from_a_coroutine():
        return await train.to_deployment("any", parameters={"config": served.recipe().public()})

    assert asyncio.run(from_a_coroutine()).parameters["config"]["grpo"]["seed"] == "42"
    served.name = served.name.replace(".", "-")
    train.to_deployment(served.name, parameters={"config": served.recipe().public()}).apply()
    assert served.config == served.recipe()
    partial = {"config": {"policy": {"optimizer": {"lr": "5e-4"}}}}
    assert served.client.create_flow_run_from_deployment(served.stored.id, parameters=partial).parameters == partial
