"""The names that release 0.1.0 gave its users stay, and a program that was written for it runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import stepwell
from stepwell.cli.main import build_parser
from stepwell.configs import schema
from stepwell.flows.evaluate import Evaluation
from stepwell.records import views
from stepwell.records.journal import Journal
from tests.released.archive import released_names

RELEASED = released_names()


def test_every_python_name_and_recipe_key_stays():
    assert set(RELEASED["python"]) <= set(stepwell.__all__)
    assert set(RELEASED["recipe keys"]) <= dict(schema.fields()).keys()


@pytest.mark.parametrize("name", RELEASED["shipped recipes"])
def test_a_shipped_recipe_stays(name):
    stepwell.load_recipe(name, ["policy.model_name=team/model", "data.train=ages", "env.rewards=[ages]"])


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_and_its_arguments_in_order(command):
    actions, released = build_parser()[1][command]._actions, RELEASED["commands"][command]
    flags = {word for word in released if word.startswith("-")}
    assert flags <= {flag for action in actions for flag in action.option_strings}
    arguments = [word for word in released if word not in flags]
    assert [action.metavar for action in actions if not action.option_strings][: len(arguments)] == arguments


def test_eval_keeps_its_json_fields():
    """test_stored.py compares the other commands' JSON with the release's own."""
    assert set(RELEASED["JSON fields"]["eval"]) <= Evaluation.model_fields.keys()


@pytest.mark.slow
def test_a_program_that_uses_the_whole_python_interface_runs(project, tiny_model, prefect_server, prefect):
    project.use(prefect_server)
    command = [sys.executable, Path(__file__).with_name("program") / "main.py", tiny_model]
    done = subprocess.run(command, cwd=project.folder, env=os.environ | project.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "All as released.\n"), done.stderr

    alone, inside = (Journal(project.folder / name) for name in ("alone", "inside"))
    flow_runs = [prefect.read_flow_run(views.status(each)["prefect"]["flow_run_id"]) for each in (alone, inside)]
    assert [(run.state_name, bool(run.parent_task_run_id)) for run in flow_runs] == [
        ("Completed", False),
        ("Completed", True),
    ]
    assert set(RELEASED["JSON fields"]["metrics"]) - {"timing/train/checkpoint"} <= set().union(*views.metrics(alone))
