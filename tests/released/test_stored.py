"""Run folders and a STEPWELL_HOME that release 0.1.0 wrote go on under today's code.

`finished` ran all four steps. `killed`, and a run from the UI, have the same recipe and stopped in step 4, so they
have a checkpoint of step 2 and must replay step 3.
"""

import json
import sqlite3
from contextlib import closing
from unittest import mock

import mlflow
import pytest
import torch
from prefect.flows import load_flow_from_entrypoint
from safetensors.torch import load_file

from stepwell.configs.automatic import RELEASED_DEFAULTS
from stepwell.configs.loader import load_recipe, override_recipe
from stepwell.configs.recipe import flatten
from stepwell.flows.inputs import find_model
from stepwell.flows.sweep import Trial, sweep
from stepwell.records import views
from stepwell.records.fork import ForkPoint
from stepwell.records.identity import last_start, recipe_of, validation_method
from stepwell.records.journal import Journal
from stepwell.workers.cluster.hardware import Hardware
from tests.inprocess import Runtime, train
from tests.project import Project, mlflow_of, mlflow_steps, snapshot
from tests.released.archive import ROOT, unpacked
from tests.up import Up

pytestmark = pytest.mark.slow

KILLED, FINISHED = Journal(ROOT / "killed"), Journal(ROOT / "finished")


@pytest.fixture(autouse=True)
def user(monkeypatch):
    """A project whose files are the archive's, and none of its own."""
    monkeypatch.setenv("STEPWELL_HOME", str(ROOT / "home"))
    # Each test gets a new database at the same path, so MLflow may keep no connection to the last one.
    monkeypatch.setenv("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    with mock.patch.object(Project, "write"):
        user = Up(ROOT, ROOT / "model")
    with unpacked():
        yield user


def rows(query):
    with closing(sqlite3.connect(ROOT / "home/prefect/prefect.db")) as database:
        return database.execute(query).fetchall()


def part_of(now, released):
    """`now`, less the fields that were added since."""
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: part_of(now[key], value) for key, value in released.items() if key in now}
    if isinstance(now, list) and isinstance(released, list) and len(now) == len(released):
        return list(map(part_of, now, released))
    return now


def assert_same_weights(folder, released, *, exactly):
    weights = [load_file(each / "model.safetensors") for each in (folder, released)]
    torch.testing.assert_close(*weights, rtol=0, atol=0 if exactly else 1e-4)


def assert_ended_as_the_release_did(journal):
    """Bit for bit, unless the run says that it is inexact, as it does on another CPU or with newer libraries."""
    status = views.status(journal)
    assert (status["state"], status["step"]) == ("completed", 4)
    assert_same_weights(journal.model, FINISHED.model, exactly=status["exact"])


def test_each_report_holds_what_the_releases_own_did(user):
    answers, before = json.loads((ROOT / "answers.json").read_text()), snapshot(KILLED.folder)
    # Only these defaults have changed. They are now left to the hardware.
    policy = answers["check recipe.yaml"][0]["config"]["policy"]
    assert {key: flatten({"policy": policy})[key] for key in RELEASED_DEFAULTS} == RELEASED_DEFAULTS
    policy["activation_checkpointing"] = None
    policy["generation"] |= {"replicas": None, "batch_size": None, "weight_sync": "auto"}
    for words in answers.keys() - {"eval"}:
        lines = [json.loads(line) for line in user.cli(*words.split(), "--json").splitlines()]
        assert part_of(lines, answers[words]) == answers[words], words
    assert snapshot(KILLED.folder) == before


def test_a_step_after_the_checkpoint_is_exported(user):
    output = user.cli("export", "killed", "--step", 3, "-o", "again")
    assert_same_weights(ROOT / "again", ROOT / "step-3", exactly="not bit-identical" not in output)


def test_the_killed_run_resumes_in_its_mlflow_run(user):
    client, run_id = mlflow_of(KILLED)
    runs = {run.info.run_id for run in client.search_runs([client.get_run(run_id).info.experiment_id])}
    commits = list(KILLED.commits)
    assert "Replaying step 3" in user.cli("resume", "killed")
    assert_ended_as_the_release_did(KILLED)
    assert list(KILLED.commits)[:3] == commits and not KILLED.commits[4].fast_paths
    assert (mlflow_of(KILLED)[1], mlflow_steps(KILLED)) == (run_id, [1, 2, 3, 4])
    assert client.get_run(run_id).info.status == "FINISHED"
    assert {run.info.run_id for run in client.search_runs([client.get_run(run_id).info.experiment_id])} == runs
    assert client.get_model_version("recipe", "2").run_id == run_id


def test_the_killed_run_is_forked(prefect):
    train(recipe_of(last_start(KILLED)), ROOT / "fork", fork=ForkPoint(KILLED, 3))
    assert_ended_as_the_release_did(fork := Journal(ROOT / "fork"))
    client, run_id = mlflow_of(fork)
    assert client.get_run(run_id).data.tags["mlflow.parentRunId"] == mlflow_of(KILLED)[1]


def test_the_finished_run_is_the_same_run_to_its_recipe_file_and_can_be_extended(prefect):
    recipe, run_id = load_recipe(ROOT / "recipe.yaml", ["grpo.max_num_steps=5"]), mlflow_of(FINISHED)[1]
    runtime = Runtime([])
    runtime.hardware = Hardware([8])  # on which a new run would choose otherwise
    train(recipe, FINISHED.folder, runtime=runtime)
    used = flatten(runtime.current("trainer").host._worker.recipe.public())
    assert {key: used[key] for key in RELEASED_DEFAULTS} == RELEASED_DEFAULTS
    assert "policy.generation" not in (FINISHED.inexact() or "")
    assert (mlflow_of(FINISHED)[1], mlflow_steps(FINISHED)) == (run_id, [1, 2, 3, 4, 5])
    methods = {validation.method for validation in FINISHED.validations}
    assert methods == {validation_method(recipe, last_start(FINISHED).inputs)}, "or accuracies can't be compared"


def test_the_sweep_finds_its_finished_runs(prefect):
    ((stored,),) = rows("select parameters from flow_run r join flow f on f.id = flow_id where f.name = 'sweep'")
    parameters, folders = json.loads(stored), set(ROOT.glob("sweep/*/"))
    standings = sweep([Trial(**trial) for trial in parameters["trials"]], parameters["sweep_dir"])
    assert {standing.run_dir for standing in standings} == folders == set(ROOT.glob("sweep/*/"))
    assert [Journal(folder).starts.numbers() for folder in folders] == [[1], [1]]


def test_the_registered_model_loads_in_mlflow_and_as_a_starting_model(monkeypatch):
    champion = override_recipe(load_recipe(ROOT / "recipe.yaml"), ["policy.model_name=models:/recipe@champion"])
    model = find_model(champion)
    assert model.registered == "models:/recipe/1"
    assert_same_weights(ROOT / model.folder, FINISHED.model, exactly=True)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", FINISHED.mlflow_links.last().address)
    loaded = mlflow.transformers.load_model("models:/recipe/1").model.state_dict()
    assert all(loaded[name].equal(value) for name, value in load_file(FINISHED.model / "model.safetensors").items())


def test_each_stored_deployment_loads_its_flow_which_takes_the_stored_parameters():
    deployments = rows("select d.id, f.name, d.name, entrypoint from deployment d join flow f on f.id = flow_id")
    names = {f"{flow}/{name}" for _, flow, name, _ in deployments}
    assert names == {"train/recipe", "train/terminal", "evaluate/terminal", "sweep/terminal"}
    for deployment, name, _, entrypoint in deployments:
        flow = load_flow_from_entrypoint(entrypoint, use_placeholder_flow=False)
        stored = rows(f"select parameters from flow_run where deployment_id = '{deployment}'")
        assert flow.name == name and stored
        for (parameters,) in stored:
            flow.validate_parameters(json.loads(parameters))


@pytest.mark.extended
def test_stored_flow_runs_are_retried_in_their_own_folders(user):
    (folder,) = ROOT.glob("runs/*")
    user.begin("recipe.yaml")
    try:
        for journal, state in ((KILLED, "Crashed"), (Journal(folder), "Cancelled")):
            flow_run, mlflow_run = journal.prefect_links.last().id, mlflow_of(journal)[1]
            user.wait_for_state(flow_run, state)
            user.set_state(flow_run, "SCHEDULED")
            user.wait_for_state(flow_run, "Completed")
            assert_ended_as_the_release_did(journal)
            assert (mlflow_of(journal)[1], mlflow_steps(journal)) == (mlflow_run, [1, 2, 3, 4])
    finally:
        user.end()
    assert list(ROOT.glob("runs/*")) == [folder]
