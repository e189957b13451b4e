"""Each route of the weights in whole runs, with faults on it. Shared memory's are in test_fault_matrix.py."""

from unittest import mock

import pytest

from stepwell.errors import DataLost
from stepwell.flows.prefect_client import using
from tests.inprocess import Fault, train
from tests.project import Project, final_state

pytestmark = pytest.mark.usefixtures("prefect")

SETTINGS = ("grpo.max_num_steps=3", "grpo.val_period=0", "policy.generation.replicas=2")
STORE, BROADCAST = "policy.generation.weight_sync=data_plane", "policy.generation.weight_sync=collective"
# One generator has the trainer's slot, and the other is reached by broadcast.
COLOCATED = "policy.generation.colocated.enabled=true"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, prefect_server):
    project = Project(tmp_path_factory.mktemp("unbroken"), tiny_model)
    with using(prefect_server):
        project.runtime = train(project.recipe(*SETTINGS), project.run_dir)
    assert len({commit.fingerprint for commit in project.journal.commits}) == 3
    return project


def routes(runtime):
    """A letter for each transfer that a trainer began: shared memory, a stream, or the data plane."""
    letters = {"trainer.share_weights": "m", "trainer.stream_weights": "s", "trainer.publish": "d"}
    return "".join(letters.get(event, "") for _, event, *_ in runtime.calls)


def test_on_one_cpu_node_no_weight_enters_the_store(unbroken, tiny_model):
    assert routes(unbroken.runtime) == "mmmm" and unbroken.runtime.count("generator.open_routes") == 2
    assert (
        unbroken.journal.metrics_of(3)["data_plane/peak_bytes"] < (tiny_model / "model.safetensors").stat().st_size / 4
    )


def test_a_generator_no_longer_holds_a_version_that_the_trainer_has_updated_in_place(project):
    runtime = train(project.recipe("grpo.max_num_steps=1", "data.validation=null"), project.run_dir)
    (generator,) = (actor.host._worker for actor in runtime.actors if actor.role == "generator")
    assert runtime.count("generator.generate") == 1 and generator.versions() == set()


@pytest.mark.parametrize(
    ("setting", "fault", "expected"),
    [
        (COLOCATED, Fault("generator.receive", 2), "ssdss"),
        (COLOCATED, Fault("trainer.stream_weights", 2, "after"), "ssss"),
        (BROADCAST, Fault("generator.generate", 2), "ssdss"),
        (STORE, Fault("generator.pull", 2, kind="damages values"), "ddddd"),
        (STORE, Fault("trainer.publish", 2, "after"), "ddddd"),
    ],
    ids=str,
)
def test_every_route_gives_the_same_run_and_the_store_serves_a_replaced_worker(
    project, unbroken, setting, fault, expected
):
    runtime = train(project.recipe(*SETTINGS, setting), project.run_dir, fault)
    assert fault.fired and final_state(project.run_dir) == final_state(unbroken.run_dir)
    assert routes(runtime) == expected and project.status()["exact"]
    assert [each["role"] for each in project.status()["recoveries"]] == [
        fault.event.partition(".")[0] if fault.kind == "dies" else "store"
    ]


def test_a_route_that_does_not_work_here_costs_no_attempt_and_is_given_up(project, unbroken):
    refusal = DataLost("the weight transfer on the device broke: not permitted")
    with mock.patch("stepwell.workers.transfer.ipc._open_arena", side_effect=refusal):
        runtime = train(project.recipe(*SETTINGS, COLOCATED, "recovery.max_attempts=1"), project.run_dir)
    assert routes(runtime) == "sdsddd" and final_state(project.run_dir) == final_state(unbroken.run_dir)
    assert ["from now on" in each for each in runtime.warnings if "through the data plane" in each] == [False, True]


def test_in_async_mode_a_generator_that_no_copy_is_left_for_has_its_version_rebuilt(project):
    recipe = project.recipe(
        "grpo.max_num_steps=3", "grpo.async_grpo.enabled=true", BROADCAST, "recovery.max_attempts=2"
    )
    train(recipe, project.folder / "clean")
    train(recipe, project.run_dir, fault := Fault("generator.generate", 2))
    assert fault.fired and final_state(project.run_dir) == final_state(project.folder / "clean")
    assert [each["role"] for each in project.status()["recoveries"]] == ["generator", "trainer"]
