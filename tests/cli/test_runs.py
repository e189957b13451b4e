"""The command line, with real Prefect, Ray and MLflow, and real signals."""

import json
import os
import random
import re
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest
from prefect.client.schemas.filters import TaskRunFilter

from benchmarks.soak import checks
from benchmarks.soak.trial import Trial
from tests.inprocess import train
from tests.project import Project, descendants, final_state, mlflow_steps, still_running, wait_until

pytestmark = pytest.mark.slow

SETTINGS = ("grpo.max_num_steps=16", "checkpointing.save_period=5", "loss_fn.reference_policy_kl_penalty=0.1")
TRAIN = ("train", "recipe.yaml", "--run-dir", "run", *SETTINGS)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    """A new user's first run, with every service embedded, watched from outside."""
    project = Project(tmp_path_factory.mktemp("unbroken"), tiny_model)
    project.env = {
        "STEPWELL_HOME": str(project.folder / "home"),
        "PYTHONPATH": str(Path(__file__).parent / "spy"),
        "SPY_LOG": str(project.write("spy.log")),
        # What stepwell must decide for itself, whatever it inherits.
        "CI": "",
        "DO_NOT_TRACK": "",
        "MLFLOW_DISABLE_TELEMETRY": "false",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    project.write("slow")
    project.driver = project.start(*TRAIN, "extra.api_key=hunter2")
    project.wait_for_step(1, project.driver)
    project.write("hold")
    project.processes = descendants(project.driver)
    watched = [psutil.Process(project.driver.pid), *still_running(project.processes)]
    project.commands = [" ".join(process.cmdline()) for process in watched]
    project.sockets = [connection for process in watched for connection in process.net_connections()]
    project.live_status = json.loads(project.cli("status", "run", "--json"))
    project.second_driver = project.cli(*TRAIN, expect=2)
    (project.folder / "hold").unlink()
    (project.folder / "slow").unlink()
    project.output = project.driver.communicate()[0]
    assert project.driver.returncode == 0, project.output
    assert len({commit.fingerprint for commit in project.journal.commits}) == 16
    return project


def test_the_terminal_shows_stages_steps_and_a_summary_and_no_library_noise(unbroken):
    ours = r"Reading|Fetching|Checking|Run folder|Starting|Loading|Validating|Accuracy|Saving|Writing|Finishing|Done"
    ours += r"|Predicting|GPUs: |Prefect: embedded|Registered|warning: step 1.: for 10 steps, nearly all replies"
    ours += r"|step \d+/16  reward \d\.\d\d .* left$|  (Accuracy|Prompt|Before|After|Model) |$"
    assert [line for line in unbroken.output.split("\n") if not re.match(ours, line)] == []
    assert re.search(
        r"Accuracy +\S+ before, \S+ after\n  Prompt .*\n  Before .*\n  After .*\n  Model ", unbroken.output
    )
    assert "Task run" not in unbroken.output and (unbroken.run_dir / "logs/driver.log").stat().st_size


def test_embedded_services_stay_on_loopback_report_nothing_and_leave_no_process(unbroken):
    listening = [each.laddr.ip for each in unbroken.sockets if each.status == psutil.CONN_LISTEN]
    assert len(listening) > 5 and set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert "outside" not in (unbroken.folder / "spy.log").read_text()
    assert not [command for command in unbroken.commands if "dashboard/dashboard.py" in command]
    assert still_running(unbroken.processes) == []


def test_torch_is_imported_once_and_not_by_the_driver(unbroken):
    importers = {int(line.split()[1]) for line in (unbroken.folder / "spy.log").read_text().splitlines()}
    assert len(importers) == 1 and importers <= {process.pid for process in unbroken.processes}  # the fork server


def test_a_live_run_reports_its_workers_and_refuses_a_second_driver(unbroken):
    workers = unbroken.live_status["workers"]
    assert unbroken.live_status["state"] == "running"
    assert {worker["role"] for worker in workers} == {"trainer", "generator", "scorer", "reference", "store"}
    assert {worker["pid"] for worker in workers} <= {process.pid for process in unbroken.processes}
    assert "is in use" in unbroken.second_driver


def test_the_flow_run_belongs_to_a_deployment_and_is_recorded_whole(unbroken):
    database = sqlite3.connect(unbroken.folder / "home/prefect/prefect.db")
    ((run_id, state, deployment, parameters),) = database.execute(
        "select id, state_name, deployment_id, parameters from flow_run"
    )
    assert (run_id, state) == (unbroken.status()["prefect"]["flow_run_id"], "Completed") and deployment
    assert json.loads(parameters)["run_dir"] == str(unbroken.run_dir)
    assert json.loads(parameters)["config"]["data"]["train"] == str(unbroken.folder / "train.jsonl")
    steps = database.execute("select state_name from task_run where name like 'step-%' or name = 'finish'").fetchall()
    assert steps == [("Completed",)] * 17


def test_a_secret_is_stored_nowhere(unbroken):
    assert [file for file in unbroken.folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []


def test_status_metrics_and_rollouts_report_a_finished_run(unbroken):
    status = json.loads(unbroken.cli("status", "run", "--json"))
    assert (status["state"], status["step"], status["exact"], status["workers"]) == ("completed", 16, True, [])
    assert status["mlflow"]["tracking_uri"] == f"sqlite:///{unbroken.folder}/home/mlflow.db"
    lines = [json.loads(line) for line in unbroken.cli("metrics", "run", "--json").splitlines()]
    assert [line["step"] for line in lines] == list(range(17))
    assert "validation/accuracy" in lines[0] and "train/reward" not in lines[0]
    samples = [json.loads(line) for line in unbroken.cli("rollouts", "run", "--step", 3, "--json").splitlines()]
    assert [sample["reward"] for sample in samples] == [sum(sample["completion_ids"]) % 11 / 10 for sample in samples]
    assert lines[3]["train/reward"] == pytest.approx(sum(sample["reward"] for sample in samples) / 6)
    for words in (["status"], ["metrics"], ["rollouts", "--step", 3]):
        assert not re.search(r"[\x00-\x09\x0b-\x1f]", unbroken.cli(*words, "run"))
    assert "Choose a step from 1 to 16" in unbroken.cli("rollouts", "run", "--step", 17, expect=2)


def test_the_same_command_on_a_finished_run_trains_nothing(unbroken):
    assert "Starting" not in unbroken.cli(*TRAIN, "extra.api_key=hunter2")
    assert unbroken.journal.starts.numbers() == [1]


@pytest.fixture
def paced(project, prefect_server):
    """A project on the user's own Prefect server, whose steps take long enough to be hit."""
    project.use(prefect_server)
    project.write("slow")
    return project


def assert_as_unbroken(project, unbroken):
    assert final_state(project.run_dir) == final_state(unbroken.run_dir)
    assert mlflow_steps(project.journal) == list(range(1, 17))
    assert project.status()["exact"]


class SoakSlice:
    """Fixed victims and kinds, so that each is sure to be hit. When in its step each fault lands is left to chance."""

    def __init__(self):
        self.left = [(role, "kill") for role in ("generator", "scorer", "store", "reference", "trainer", "trainer")]
        self.left += [("driver", "freeze"), ("raylet", "freeze"), ("store", "hang"), ("fork-server", "kill")]

    def aims(self, moment):
        """The trainer's second death is aimed at the replay that its first has caused."""
        return [random.Random(len(self.left))] if moment in ("step", "replay") else []

    def choose(self, rng, moment, step, present):
        return self.left.pop(0) if self.left and self.left[0][0] in present else None


def test_a_slice_of_the_soak(paced, unbroken):
    plan, words = SoakSlice(), ["recipe.yaml", *SETTINGS, "recovery.deadlines.heartbeat=5", "recovery.max_attempts=20"]
    planned = list(plan.left)
    trial = Trial(paced.folder, words, paced.env | {"STEPWELL_HOME": str(paced.folder / "home")}, plan, stall_s=240)
    assert trial.run() == [], trial.output.read_text()
    assert [(fault["victim"], fault["kind"]) for fault in trial.faults] == planned
    assert checks.against_twin(paced.journal, checks.outcome(unbroken.journal)) == []
    assert checks.against_its_past(trial.watcher.first_seen, trial.output.read_text()) == []
    assert checks.in_mlflow(paced.journal) == []
    assert_as_unbroken(paced, unbroken)
    recoveries = paced.status()["recoveries"]
    assert {each["role"] for each in recoveries} >= {"generator", "scorer", "store", "reference", "trainer"}
    assert any("no heartbeat" in each["cause"] for each in recoveries if each["role"] == "store")


@pytest.mark.parametrize(
    "second",
    [(("resume", "run"), signal.SIGTERM), pytest.param((TRAIN, signal.SIGINT), marks=pytest.mark.extended)],
    ids=["terminated", "interrupted"],
)
def test_the_driver_is_killed_and_then_asked_to_stop(paced, unbroken, prefect, second):
    flow_runs = []
    for words, number in [(TRAIN, signal.SIGKILL), second]:
        driver = paced.start(*words)
        paced.wait_for_step(paced.journal.commits.last_number() + 2, driver)
        processes = descendants(driver)
        driver.send_signal(number)
        output = driver.communicate()[0]
        wait_until(lambda processes=processes: not still_running(processes))
        flow_runs.append(paced.status()["prefect"]["flow_run_id"])
        if number != signal.SIGKILL:
            assert (driver.returncode, paced.status()["state"]) == (128 + number, "stopped"), output
            assert f"stepwell resume {paced.run_dir}" in output and "Traceback" not in output
    (paced.folder / "slow").unlink()
    train(paced.recipe(*SETTINGS), paced.run_dir, resuming=True)
    assert_as_unbroken(paced, unbroken)
    assert paced.journal.mlflow_links.numbers() == [1]
    assert [prefect.read_flow_run(each).state_name for each in flow_runs] == ["Crashed", "Cancelled"]
    tasks = prefect.read_task_runs(task_run_filter=TaskRunFilter(flow_run_id={"any_": flow_runs[:1]}))
    assert tasks and not [task.name for task in tasks if task.state and task.state.is_running()]


def test_a_fork_goes_on_from_a_step_that_has_no_checkpoint_and_outlasts_its_own_ray(paced, unbroken):
    """With Ray's supervisor killed first, and on a file system whose locks are those of NFS."""
    paced.env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1] / "nfs"), str(Path(__file__).parents[2])])
    driver = paced.start("fork", unbroken.run_dir, "--step", 11, "--run-dir", "run", "env.rewards=[rewards.py:score]")
    processes = []

    def losses():
        return [each["cause"] for each in paced.status()["recoveries"] if each["role"] == "ray"]

    for count, victim in enumerate(("gcs_server", "raylet"), 1):
        paced.wait_for_step(max(11, paced.journal.commits.last_number()) + 1, driver)
        paced.write("hold")
        running = still_running(descendants(driver))
        if not processes:
            assert "is in use" in paced.cli("resume", "run", expect=2)
            next(each for each in running if "stepwell.processes.supervisor" in each.cmdline()).kill()
        processes += running
        next(each for each in running if each.name() == victim).kill()
        wait_until(lambda running=running: not [each for each in still_running(running) if each.name() == "raylet"])
        (paced.folder / "hold").unlink()
        wait_until(lambda count=count: len(losses()) == count or driver.poll() is not None)
    output = driver.communicate()[0]
    assert driver.returncode == 0 and "Traceback" not in output, output
    assert final_state(paced.run_dir) == final_state(unbroken.run_dir)
    assert losses() == ["the run's own Ray cluster died"] * 2
    wait_until(lambda: not still_running(processes))
