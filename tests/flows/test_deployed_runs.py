"""Flow runs as a runner starts them, but in this process: their parameters, Retry, their states and their logs."""

import re
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, nullcontext, suppress
from datetime import UTC, datetime, timedelta

import pytest
from prefect import flow
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter, LogFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import Abort
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.logging.loggers import flow_run_logger
from prefect.states import Cancelled, Pending

import stepwell
from stepwell.errors import RewardRaised, RunFailed, StepwellError
from stepwell.flows.deployments import register, terminal_deployment
from stepwell.flows.home import home
from stepwell.flows.launch import launch
from stepwell.flows.prefect_client import environment_for
from stepwell.flows.sweep import sweep
from stepwell.flows.train import train
from stepwell.flows.up.deploy import deploy
from stepwell.records import lock
from stepwell.records.identity import recipe_of
from stepwell.records.journal import Journal
from tests.inprocess import Fault, Runtime, without_ray

SHORT = ("grpo.max_num_steps=2", "data.validation=null")
NO_TIME = "checkpointing.checkpoint_must_save_by=00:00:00:01"


class Runner:
    def __init__(self, project, client, api):
        self.project, self.client, self.api, self.name = project, client, api, f"recipe-{uuid.uuid4().hex[:8]}"

    def recipe(self, *overrides):
        return self.project.recipe(f"name={self.name}", *SHORT, *overrides)

    def deploy(self, *overrides):
        deploy([self.recipe(*overrides)], self.api, ExitStack(), pytest.fail)
        self.deployment = self.client.read_deployment_by_name(f"train/{self.name}")

    def submit(self, **parameters):
        return self.client.create_flow_run_from_deployment(self.deployment.id, parameters=parameters).id

    def schedule(self, cron, **parameters):
        """The first run of a new schedule."""
        rule = [(CronSchedule(cron=cron), True)]
        (schedule,) = self.client.create_deployment_schedules(self.deployment.id, rule, parameters=parameters)
        span = {"start_time": (datetime.now(UTC) - timedelta(days=3)).isoformat(), "min_runs": 1, "max_runs": 1}
        self.client.request("POST", f"/deployments/{self.deployment.id}/schedule", json=span)
        runs = self.client.read_flow_runs(deployment_filter=DeploymentFilter(id={"any_": [self.deployment.id]}))
        return next(run for run in runs if run.created_by and run.created_by.id == schedule.id)

    def run(self, flow_run_id, entrypoint=train):
        """Starts it, or retries it. Returns its state."""
        self.client.set_flow_run_state(flow_run_id, Pending(), force=True)
        flow_run = self.client.read_flow_run(flow_run_id)
        with without_ray(Runtime([])), suppress(StepwellError, Abort):
            run_flow(entrypoint, flow_run, error_logger=flow_run_logger(flow_run))
        return self.client.read_flow_run(flow_run_id).state

    def from_the_terminal(self, recipe, *faults):
        with without_ray(runtime := Runtime(faults)):
            return launch(lambda: stepwell.train, recipe, self.project.run_dir, runtime), runtime

    @property
    def terminal_run(self):
        return uuid.UUID(self.project.journal.prefect_links.last().id)

    def journal(self, flow_run_id):
        (folder,) = self.project.folder.glob(f"runs/*-{flow_run_id.hex[-6:]}")
        return Journal(folder)

    def logs(self, flow_run_id):
        APILogWorker.drain_all()
        return self.client.read_logs(LogFilter(flow_run_id={"any_": [flow_run_id]}))

    def errors(self, flow_run_id):
        return [log.message for log in self.logs(flow_run_id) if log.level >= 40]


@pytest.fixture
def runner(project, prefect, prefect_server, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("stepwell.flows.launch.prefect_api", lambda: nullcontext(prefect_server))
    return Runner(project, prefect, prefect_server)


def test_what_a_run_leaves_out_takes_the_deployments_value_also_after_the_recipe_changes(runner):
    runner.deploy("extra.level=3")
    config = 'config={"policy": {"optimizer": {"weight_decay": "5e-4"}}, "extra": {"more": 1}}'
    command = [sys.executable, "-m", "prefect", "deployment", "run", f"train/{runner.name}", "-p", config]
    command += ["-p", rf"overrides=grpo.seed=1_000\n\n{NO_TIME}"]
    output = subprocess.check_output(command, env=environment_for(runner.api), text=True)
    flow_run = uuid.UUID(re.search(r"UUID: (\S+)", output)[1])
    meant = runner.recipe(
        "extra.level=3", "extra.more=1", "policy.optimizer.weight_decay=0.0005", "grpo.seed=1000", NO_TIME
    )
    state = runner.run(flow_run)
    journal = runner.journal(flow_run)
    assert recipe_of(journal.starts.last()) == meant and meant.policy.optimizer.lr == 0.01
    assert any("differ" in log.message and "grpo.seed=1000" in log.message for log in runner.logs(flow_run))

    assert (state.name, state.is_cancelled(), journal.commits.numbers()) == ("Stopped", True, [1])
    assert runner.logs(flow_run)[-1].message == state.message and "time limit after step 1" in state.message
    runner.deploy("policy.optimizer.lr=0.5", "extra.other=1")
    assert runner.run(flow_run).is_completed() and recipe_of(journal.starts.last()) == meant
    assert journal.commits.numbers() == [1, 2] and runner.errors(flow_run) == []


def test_a_schedules_own_parameters_may_be_partial_and_only_its_own_run_skips_it(runner):
    runner.deploy("grpo.max_num_steps=1")
    first = runner.schedule("0 2 * * *")
    second = runner.schedule("0 3 * * *", config={"__prefect_kind": "json", "value": '{"grpo": {"seed": 7}}'})
    with lock.holding(home("turns") / str(first.created_by.id)):
        assert runner.run(second.id).is_completed()
        state = runner.run(first.id)
    assert recipe_of(runner.journal(second.id).starts.last()) == runner.recipe("grpo.max_num_steps=1", "grpo.seed=7")
    assert state.name == "Skipped" and runner.errors(first.id) == []
    assert runner.logs(first.id)[-1].message == state.message


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"config": {"schedule": {"cron": "0 2 * * *"}}}, "a run can't set `schedule`"),
        ({"overrides": "grpo.max_steps=3"}, "overrides: unknown key grpo.max_steps. Did you mean grpo.max_num_steps?"),
        ({"config": {"policy": {"generation": {"top_p": "1.5"}}}}, "top_p: should be less than or equal to 1"),
    ],
)
def test_a_wrong_setting_fails_the_run_with_one_message(runner, parameters, message):
    runner.deploy()
    flow_run = runner.submit(**parameters)
    assert runner.run(flow_run).is_failed() and not (runner.project.folder / "runs").exists()
    assert runner.errors(flow_run) == [runner.logs(flow_run)[-1].message] and message in runner.errors(flow_run)[0]


def test_a_whole_recipe_gets_nothing_from_the_deployment_and_retry_begins_a_run_that_never_began(runner):
    runner.deploy("extra.level=3")
    recipe = runner.recipe("name=other", "grpo.max_num_steps=1", "data.train=late.jsonl", "schedule.cron=0 2 * * *")
    flow_run = runner.submit(config=recipe.public(), run_dir=str(runner.project.run_dir))
    assert "late.jsonl" in runner.run(flow_run).message
    shutil.copy("train.jsonl", "late.jsonl")
    assert runner.run(flow_run).is_completed() and recipe_of(runner.project.journal.starts.last()) == recipe
    assert any("starts no further runs" in log.message for log in runner.logs(flow_run))


@pytest.mark.parametrize("origin", ["ui", "terminal"])
def test_a_failure_is_readable_and_retry_refuses_a_folder_that_has_moved(runner, origin):
    broken = runner.project.write("broken")
    if origin == "ui":
        runner.deploy()
        runner.run(flow_run := runner.submit())
        folder = runner.journal(flow_run).folder
    else:
        with pytest.raises(RunFailed):
            runner.from_the_terminal(runner.recipe())
        flow_run, folder = runner.terminal_run, runner.project.run_dir
    logs = runner.logs(flow_run)
    warnings = [log.message for log in logs if log.level == 30]
    assert len(warnings) == 2 and all(": the grader is broken. Trying again" in text for text in warnings)
    assert runner.errors(flow_run) == [logs[-1].message]
    assert re.search(r'\n  File ".*rewards.py", line \d+, in score\n.*\nZeroDivisionError: the', logs[-1].message)
    assert not [log.message for log in logs if "\\n" in log.message or "site-packages" in log.message]

    broken.unlink()
    moved = folder.rename(folder.with_name("moved"))
    state = runner.run(flow_run)
    assert state.is_failed() and str(folder) in state.message and "stepwell resume" in state.message
    assert not folder.exists()
    moved.rename(folder)
    assert runner.run(flow_run).is_completed() and Journal(folder).starts.numbers() == [1, 2]


def test_retry_of_a_sweep_refuses_a_trial_that_has_moved_and_goes_on_with_the_others(runner):
    recipes = {"a": runner.recipe(NO_TIME), "b": runner.recipe("grpo.max_num_steps=1")}
    trials = [{"settings": name, "config": recipe.public()} for name, recipe in recipes.items()]
    parameters = {"trials": trials, "sweep_dir": str(folder := runner.project.folder / "sweep")}
    flow_run = runner.client.create_flow_run_from_deployment(
        register(terminal_deployment(sweep)), parameters=parameters, state=Cancelled()
    ).id
    assert "time limit" in runner.run(flow_run, sweep).message
    (subflow,) = runner.client.read_flow_runs(flow_run_filter=FlowRunFilter(parent_flow_run_id={"any_": [flow_run]}))
    assert not subflow.state.is_completed()

    (first,) = folder.iterdir()
    moved = folder.rename(folder.with_name("moved"))
    message = runner.run(flow_run, sweep).message
    assert str(first) in message and "stepwell sweep" in message and not folder.exists()
    moved.rename(folder)
    assert runner.run(flow_run, sweep).is_completed()
    assert [Journal(each).commits.numbers() for each in sorted(folder.iterdir())] == [[1, 2], [1]]


def test_a_terminal_run_at_its_time_limit_returns_its_result_and_is_not_completed(runner):
    terminal = register(terminal_deployment(train))
    runner.client.update_deployment(terminal, DeploymentUpdate(concurrency_limit=1))
    try:
        result, runtime = runner.from_the_terminal(runner.recipe(NO_TIME))
        assert runner.client.read_deployment(terminal).global_concurrency_limit.limit == 1
    finally:
        runner.client.update_deployment(terminal, DeploymentUpdate(concurrency_limit=None))
    assert (result.step, result.model_dir) == (1, None) and runner.api.describe() in runtime.notes
    assert runner.client.read_flow_run(runner.terminal_run).state_name == "Stopped"
    assert runner.run(runner.terminal_run).is_completed() and runner.project.journal.commits.numbers() == [1, 2]


def test_a_subflow_at_its_time_limit_returns_its_result_and_is_not_completed(runner):
    @flow
    def pipeline():
        recipe = runner.recipe(NO_TIME).public()
        return train.with_options(flow_run_name="mine")(recipe, runner.project.run_dir, "extra.api_key=hush")

    with without_ray(Runtime([])):
        state = pipeline(return_state=True)
    assert state.is_completed() and (state.result().step, state.result().model_dir) == (1, None)
    subflow = runner.client.read_flow_run(runner.terminal_run)
    assert (subflow.name, subflow.state_name, subflow.parameters["overrides"]) == (
        "mine",
        "Stopped",
        "extra.api_key=***",
    )


def test_stopping_a_terminal_run_logs_no_error(runner):
    def interrupt(_):
        raise KeyboardInterrupt

    fault = Fault("trainer.update", 0, kind=interrupt)
    with pytest.raises(KeyboardInterrupt):
        runner.from_the_terminal(runner.recipe(), fault)
    assert fault.fired and runner.client.read_flow_run(runner.terminal_run).state.is_cancelled()
    assert runner.errors(runner.terminal_run) == [] and runner.logs(runner.terminal_run)[-1].message.startswith(
        "Stopped."
    )


@pytest.mark.parametrize(
    ("trace", "text"),
    [
        ("ValueError: two\nlines.", ": two lines"),
        ("ValueError", ""),
        (
            "KeyError: 1\n\nDuring handling ...\n\nTraceback (most recent call last):\n  File 'r.py'\na.Down: 503",
            ": 503",
        ),
    ],
)
def test_a_cause_ends_with_the_last_exceptions_own_text(trace, text):
    error = RewardRaised(
        f"reward f raised\nTraceback (most recent call last):\n  File 'r.py'\n    a: int = f()\n{trace}"
    )
    assert error.cause == f"reward f raised{text}"


def test_importing_the_flows_does_not_race_mlflows_thread_for_sqlalchemy():
    code = "import sys, stepwell.flows.in_process, stepwell.flows.sweep; print('sqlalchemy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
