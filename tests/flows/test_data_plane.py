"""Whole runs on either store."""

import socket
from unittest import mock

import psutil
import pytest

from stepwell.dataplane.stores.mooncake import library
from stepwell.errors import BadInput, RunFailed
from stepwell.flows.prefect_client import using
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.actors.store import StoreWorker
from tests.inprocess import Fault, train
from tests.optional import require
from tests.project import Project, final_state

pytestmark = pytest.mark.usefixtures("prefect")

SETTINGS = ("loss_fn.reference_policy_kl_penalty=0.1", "policy.generation.weight_sync=data_plane")


@pytest.fixture(scope="module")
def simple(tmp_path_factory, tiny_model, prefect_server):
    project = Project(tmp_path_factory.mktemp("simple"), tiny_model)
    with using(prefect_server):
        train(project.recipe(*SETTINGS), project.run_dir)
    assert len({commit.fingerprint for commit in project.journal.commits}) == 4
    return project


def test_each_step_reports_its_traffic_and_what_the_store_held(simple, tiny_model):
    of = {name.removeprefix("data_plane/"): value for name, value in simple.journal.metrics_of(4).items()}
    weights = (tiny_model / "model.safetensors").stat().st_size
    assert all(
        of[name] == pytest.approx(of[f"put/{name}"] + of[f"get/{name}"]) for name in ("bytes", "keys", "seconds")
    )
    assert of["sweep/keys"] == of["put/keys"] and of["sweep/seconds"] > 0
    assert 0 < of["outstanding_bytes"] < weights / 4 < weights < of["peak_bytes"] < 1.2 * weights


def test_mooncake_gives_the_same_weights_also_when_its_master_dies(project, simple):
    require("mooncake.store")
    fault = Fault("trainer.update", 3, kind=lambda runtime: runtime.current("store").host._worker._service.__exit__())
    runtime = train(project.recipe(*SETTINGS, "data_plane.backend=mooncake"), project.run_dir, fault)
    assert fault.fired and final_state(project.run_dir) == final_state(simple.run_dir)
    assert ["lost Mooncake's master" in each["cause"] for each in project.status()["recoveries"]] == [True]
    assert not runtime.stored and not [text for text in runtime.warnings if "authentication" in text]


def test_a_master_that_hangs_costs_one_attempt_and_no_other_worker(project, simple):
    require("mooncake.store")

    def freeze(runtime):
        supervisor = psutil.Process(runtime.current("store").host._worker._service._supervisor.pid)
        for master in supervisor.children(recursive=True):
            master.suspend()

    fault = Fault("trainer.update", 3, kind=freeze)
    settings = "data_plane.backend=mooncake", "recovery.max_attempts=2", "recovery.deadlines.heartbeat=4"
    train(project.recipe(*SETTINGS, *settings, "recovery.deadlines.trainer=25"), project.run_dir, fault)
    assert fault.fired and final_state(project.run_dir) == final_state(simple.run_dir)
    assert [each["role"] for each in project.status()["recoveries"]] == ["store"]


def test_a_master_of_the_user_s_own_is_joined_and_left_running(project, simple):
    require("mooncake.store")
    (project.folder / "logs").mkdir()
    theirs = StoreWorker(WorkerSetup(project.recipe(), None, project.folder, 1))
    master = theirs.start_master("127.0.0.1")
    with theirs._service:
        recipe = project.recipe(*SETTINGS, "data_plane.backend=mooncake", f"data_plane.mooncake.master={master}")
        runtime = train(recipe, project.run_dir)
        assert runtime.count("store.start_master") == 0 and library.is_listening(master)
    assert any("open to the network with your own master" in text for text in runtime.warnings)
    assert final_state(project.run_dir) == final_state(simple.run_dir)


def test_a_store_too_small_for_the_weights_is_refused_before_anything_is_written(project):
    with pytest.raises(BadInput, match=r"capacity_gib: 1 x 1e-05 GiB can't hold the model's weights"):
        train(project.recipe("data_plane.capacity_gib=1e-5"), project.run_dir)
    assert not project.run_dir.exists()


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        ("libibverbs.so.1: cannot open shared object file", "apt-get install libibverbs1$"),
        ("libcudart.so.12: cannot open shared object file", "mooncake-transfer-engine-non-cuda"),
        ("No module named 'mooncake'", "`mooncake` extra"),
    ],
)
def test_what_mooncake_lacks_is_named(cause, remedy):
    with mock.patch.object(library, "importlib") as importlib, pytest.raises(BadInput, match=remedy):
        importlib.import_module.side_effect = ImportError(cause)
        library.import_mooncake()


def test_a_master_that_is_not_there_is_named(project, monkeypatch):
    monkeypatch.setattr(library, "_MASTER_TIMEOUT_S", 0)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{unused.getsockname()[1]}"
        settings = project.recipe(f"data_plane={{backend: mooncake, mooncake: {{master: '{master}'}}}}").data_plane
        with pytest.raises(RunFailed, match=f"no Mooncake master answers at {master}"):
            library.connect(settings.mooncake, master, "127.0.0.1", 0)
