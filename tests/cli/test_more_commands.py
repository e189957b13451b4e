"""`sweep`, `eval`, `export`, `init`, and the examples."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.workers.process import ProcessWorker
from transformers import AutoModelForCausalLM

from stepwell.cli.main import main
from stepwell.configs.loader import load_recipe
from stepwell.records import views
from stepwell.records.journal import Journal
from stepwell.workers.actors.rebuild import export_step
from tests.inprocess import Runtime, train, without_ray
from tests.project import mlflow_of, snapshot
from tests.workers.training.support import fingerprint_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def project(project, prefect_server):
    project.use(prefect_server)
    return project


@pytest.fixture(params=["in this process", pytest.param("on Ray", marks=pytest.mark.extended)])
def cli(request, project, prefect_server, monkeypatch, capfd):
    def in_this_process(*words, expect=0):
        with without_ray(Runtime([])):
            assert main(words) == expect
        return "".join(capfd.readouterr())

    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("stepwell.cli.sweep.prefect_api", lambda: nullcontext(prefect_server))
    return project.cli if request.param == "on Ray" else in_this_process


def test_a_sweep_outlasts_a_failed_run_goes_on_and_ranks_its_runs(project, prefect, cli):
    project.write("other.py", "def score(completion): return undefined")
    words = ["sweep", "recipe.yaml", "env.rewards=[other.py:score],[rewards.py:score]", "grpo.max_num_steps=1"]
    assert "1 of 2 runs did not finish" in cli(*words, expect=1)
    project.write("other.py", "def score(completion_ids): return -1 - completion_ids[0]")
    output = cli(*words)

    rows = [line.split()[:2] for line in output.partition("\nrank ")[2].splitlines()[1:3]]
    assert rows == [["1", "env.rewards=[rewards.py:score]"], ["2", "env.rewards=[other.py:score]"]]
    journals = [Journal(folder) for folder in sorted(project.folder.glob("runs/*/*"))]
    assert [len(journal.starts.numbers()) for journal in journals] == [2, 1], "the finished run was not trained again"
    client = mlflow_of(journals[0])[0]
    (parent,) = {client.get_run(mlflow_of(journal)[1]).data.tags["mlflow.parentRunId"] for journal in journals}
    assert "| rank |" in client.get_run(parent).data.tags["mlflow.note.content"]
    child = prefect.read_flow_run(journals[0].prefect_links.last().id)
    sweep = prefect.read_task_run(child.parent_task_run_id).flow_run_id
    assert len(prefect.read_flow_runs(flow_run_filter=FlowRunFilter(parent_flow_run_id={"any_": [sweep]}))) == 2


def test_export_rebuilds_a_step_and_eval_measures_it_as_validation_did(project):
    sampled = ("grpo.val_period=3", "grpo.val_num_generations_per_prompt=4")
    train(project.recipe(*sampled), project.run_dir)
    before = snapshot(project.run_dir)
    project.cli("export", "run", "--step", 3, "-o", "three")
    assert snapshot(project.run_dir) == before
    exported = AutoModelForCausalLM.from_pretrained(project.folder / "three")
    assert fingerprint_of(exported.named_parameters()) == project.journal.commits[3].fingerprint
    export_step(project.journal, 3, project.folder / "half", False, pytest.fail, "bfloat16")
    half = AutoModelForCausalLM.from_pretrained(project.folder / "half")
    assert half.lm_head.weight.equal(exported.lm_head.weight.bfloat16())
    assert "is not empty" in project.cli("export", "run", "--step", 2, "-o", "three", expect=2)
    assert "Choose from: 0 to 4" in project.cli("export", "run", "--step", 5, expect=2)

    report = json.loads(
        project.cli("eval", "three", "recipe.yaml", "policy.parallel.tensor=3", "-k", 4, "--json").splitlines()[-1]
    )
    validation = project.journal.validations[3].metrics
    assert (report["accuracy"], report["pass_k"]) == pytest.approx(
        (validation["validation/accuracy"], validation["validation/pass_k"])
    )
    assert report["accuracy_ci"][0] < report["accuracy"] < report["accuracy_ci"][1]
    assert (report["prompts"], list(report["pass_at"])) == (2, ["1", "2", "4"])
    assert not list(project.folder.glob(".stepwell-*"))


def test_the_starter_files_train(project, tiny_model):
    assert "already exists" in project.cli("init", expect=2)
    project.cli("init", "starter")
    overrides = [f"policy.model_name={tiny_model}", "grpo.max_num_steps=2", "grpo.max_val_samples=2"]
    train(load_recipe(project.folder / "starter/recipe.yaml", overrides), project.run_dir)
    assert project.journal.metrics_of(1)["train/grad_norm"] > 0


def test_the_nightly_example_is_a_valid_recipe():
    recipe = load_recipe(EXAMPLES / "nightly.yaml")
    assert (recipe.policy.model_name, recipe.schedule.cron) == (f"models:/{recipe.name}@champion", "0 2 * * *")


@pytest.mark.extended
def test_the_work_pool_example_trains_on_a_prefect_worker(project, prefect):
    template = ProcessWorker.get_default_base_job_template()
    prefect.create_work_pool(WorkPoolCreate(name="gpus", type="process", base_job_template=template))

    def run(*words):
        done = subprocess.run(
            [sys.executable, *words], cwd=project.folder, env=os.environ | project.env, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()

    run(EXAMPLES / "work_pool.py", "recipe.yaml", "gpus", "shared")
    flow_run = prefect.create_flow_run_from_deployment(prefect.read_deployment_by_name("train/recipe").id)
    run("-m", "prefect", "worker", "start", "--pool", "gpus", "--run-once")
    assert prefect.read_flow_run(flow_run.id).state_name == "Completed"
    (folder,) = project.folder.glob("shared/*")
    assert views.status(Journal(folder))["step"] == 4
