"""Models that share a device. The CPU stands for the GPU: tensors really leave their memory for a host buffer."""

from collections import Counter, defaultdict

import pytest

from stepwell.workers.rollout.transformers.backend import TransformersGenerator
from stepwell.workers.training.torch.backend import TorchTrainer
from stepwell.workers.transfer import parking
from tests.inprocess import Fault, Runtime, train
from tests.project import final_state

pytestmark = pytest.mark.usefixtures("prefect")

SETTINGS = ("loss_fn.reference_policy_kl_penalty=0.1", "checkpointing.save_period=10", "policy.precision=bfloat16")
COLOCATED, OFFLOAD = "policy.generation.colocated.enabled=true", "policy.generation.colocated.offload=true"


class Recorder(Runtime):
    """Notes the bytes that go between the device and a host buffer, by step, and the buffers that are allocated."""

    def __init__(self, monkeypatch, *faults):
        super().__init__(faults)
        self.moved, self.buffers = defaultdict(Counter), Counter()
        allocate, copies = parking.host_buffer, parking.Parking._copies

        def host_buffer(size, device):
            self.buffers[self.step] += bool(size)
            return allocate(size, device)

        def counted_copies(own, storages):
            self.moved[self.step][self.running.role, "in" if own._parked else "out"] += sum(own._sizes)
            return copies(own, storages)

        monkeypatch.setattr(parking, "host_buffer", host_buffer)
        monkeypatch.setattr(parking.Parking, "_copies", counted_copies)

    def backend(self, role):
        return self.current(role).host._worker.backend


def size(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def test_nothing_moves_if_both_sides_fit(project, monkeypatch):
    runtime = train(project.recipe(*SETTINGS, COLOCATED), project.run_dir, runtime=Recorder(monkeypatch))
    assert not runtime.moved and not runtime.buffers and not runtime.count("trainer.publish")
    assert runtime.count("trainer.stream_weights") == 5 and "timing/train/offload" not in project.journal.metrics_of(3)


@pytest.mark.parametrize("lora", [False, True])
def test_otherwise_each_parked_tensor_goes_once_each_way_and_a_frozen_one_only_comes(project, monkeypatch, lora):
    recipe = project.recipe(*SETTINGS, COLOCATED, OFFLOAD, f"policy.lora.enabled={lora}")
    runtime = train(recipe, project.run_dir, runtime=Recorder(monkeypatch))
    parameters = list(runtime.backend("trainer").model.parameters())
    trained = size(each for each in parameters if each.requires_grad)
    expected = {("trainer", "out"): 3 * trained, ("trainer", "in"): 2 * trained + size(parameters)}
    if lora:
        expected["generator", "in"] = sum(each.nbytes for each in runtime.backend("generator")._runner.weights()[1])
    else:
        expected["reference", "in"] = sum(each.nbytes for each in runtime.backend("reference").model.parameters())
    assert +runtime.moved[3] == expected, "step 3 validates too"
    assert not runtime.buffers[3] + runtime.buffers[4] + runtime.count("trainer.publish")
    assert project.journal.metrics_of(3)["timing/train/offload"] > 0


def test_each_model_works_and_starts_with_the_device_to_itself_also_after_faults(project, monkeypatch):
    faults = Fault("generator.generate", 2), Fault("reference.keep_on_gpu", 3, nth=3), Fault("trainer.update", 4)
    runtime, seen = Runtime(faults), set()

    def on_device():
        found = set()
        for actor in runtime.actors:
            if actor.state == "alive" and (backend := getattr(actor.host._worker, "backend", None)):
                weights = backend._runner.weights()[0] if actor.role == "generator" else backend.model.parameters()
                found |= {actor.role} if size(weights) else set()
                if actor.role == "trainer" and size(state["exp_avg"] for state in backend.optimizer.state.values()):
                    found.add("moments")
        return found

    def watch(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, **k: (seen.add((name, *sorted(on_device()))), method(*a, **k))[1])

    for name in ("__init__", "train", "logprobs", "snapshot", "load", "export"):
        watch(TorchTrainer, name)
    for name in ("__init__", "load_weights", "generate"):
        watch(TransformersGenerator, name)
    train(project.recipe(SETTINGS[0], COLOCATED, OFFLOAD), project.run_dir, runtime=runtime)
    monkeypatch.undo()
    assert seen == {
        ("__init__",),
        ("load_weights", "generator", "trainer"),
        ("generate", "generator"),
        ("logprobs", "reference"),
        *((name, "trainer") for name in ("train", "load")),
        *((name, "moments", "trainer") for name in ("train", "snapshot", "export")),
    }
    train(project.recipe(SETTINGS[0]), project.folder / "apart")
    assert all(fault.fired for fault in faults) and final_state(project.run_dir) == final_state(
        project.folder / "apart"
    )
    assert len({commit.fingerprint for commit in project.journal.commits}) == 4
