"""A GPU that is full ends the run at once, with advice."""

import os
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from stepwell.configs.loader import load_recipe, override_recipe
from stepwell.configs.resuming import OPERATIONAL
from stepwell.errors import BadInput, RunFailed
from stepwell.records.identity import last_start, recipe_of
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.actors.trainer import TrainerWorker
from stepwell.workers.cluster.fleet import Fleet
from stepwell.workers.cluster.placement import Request
from stepwell.workers.cluster.roles import ROLES
from stepwell.workers.cluster.runtime import Host, Unexpected
from stepwell.workers.rollout.vllm.engine import with_ranks_errors
from stepwell.workers.training.torch.backend import TorchTrainer
from tests.inprocess import Actor, Runtime, train, without_ray

FULL = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.11 GiB of which 1 GiB is free."
VLLM = "policy.generation.backend=vllm"


def setup_of(*overrides, **others):
    return WorkerSetup(load_recipe("quickstart", overrides), None, None, 1, **others)


def start_raising(error, role, setup):
    with mock.patch.object(Host, "run", side_effect=error):
        return Host().call("start", (ROLES[role].builder, setup)).error


def remedies(error):
    return [line.strip() for line in str(error).splitlines() if line.startswith("  ")]


def test_the_run_fails_at_once_and_resumes_with_the_advice(project, prefect):
    recipe, runtime = project.recipe("grpo.max_num_steps=2"), Runtime([])
    real = TorchTrainer.train

    def full_in_step_2(*args, **kwargs):
        norm = real(*args, **kwargs)  # the weights have changed by now
        if runtime.step == 2:
            raise torch.OutOfMemoryError(FULL)
        return norm

    with mock.patch.object(TorchTrainer, "train", full_in_step_2), pytest.raises(RunFailed) as failure:
        train(recipe, project.run_dir, runtime=runtime)
    assert "the trainer ran out of GPU memory: CUDA out of memory. Tried to allocate 2.00 GiB" in str(failure.value)
    assert "stepwell plan" in str(failure.value)
    assert sum(actor.role == "trainer" for actor in runtime.actors) == 1 and not runtime.warnings
    assert (project.status()["state"], project.status()["step"]) == ("failed", 1)
    assert "ran out of GPU memory" in str(runtime.current("trainer").host.call("receipt", ()).error)

    first, batch = project.journal.commits[1], project.journal.seals[2]
    advice = [each for each in remedies(failure.value) if " " not in each and "cpu_offload" not in each]
    assert "policy.activation_checkpointing=true" in advice
    train(override_recipe(recipe_of(last_start(project.journal)), advice), project.run_dir, resuming=True)
    assert (project.journal.commits[1], project.journal.seals[2]) == (first, batch)
    assert project.status()["state"] == "completed" and project.journal.commits[2].fingerprint != first.fingerprint


def test_one_rank_s_error_is_the_group_s_while_the_others_wait_for_it():
    class Rank(Actor):
        def submit(self, method, /, *args, **kwargs):
            return Future() if (method, self.rank) == ("receipt", 0) else super().submit(method, *args, **kwargs)

    runtime, worker = Runtime([]), SimpleNamespace(receipt=mock.Mock(side_effect=torch.OutOfMemoryError(FULL)))
    runtime.request = Request((2,), True, {"trainer": 2})
    runtime.spawn = lambda role, rank: runtime.actors.append(Rank(runtime, role, rank)) or runtime.actors[-1]
    with without_ray(runtime), mock.patch.object(Host, "run", return_value=worker):
        with mock.patch("stepwell.workers.cluster.fleet.form_process_group"):
            fleet = Fleet(runtime, {"trainer": 2}, setup_of("policy.parallel.data=2"))
            fleet.revive()
        with pytest.raises(RunFailed, match=r"(?s)the trainer of rank 1 ran out of GPU memory.*logs/trainer-1\.log"):
            fleet.trainer.receipt()
    assert [actor.state for actor in runtime.actors] == ["dies", "dies"]


def test_a_script_gets_its_own_traceback_and_no_advice_to_resume():
    host = Host()
    worker = SimpleNamespace(rank=0, train=mock.Mock(side_effect=torch.OutOfMemoryError(FULL)))
    worker.call_for_script = partial(TrainerWorker.call_for_script, worker)
    with mock.patch.object(Host, "run", return_value=worker):
        host.call("start", (ROLES["trainer"].builder, setup_of()))
    error = host.call("call_for_script", ("train", (), {})).error
    assert type(error) is RunFailed and str(error).startswith("train raised on rank 0:") and FULL in str(error)


def wrapped(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError(
            "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
        ),
        RuntimeError("CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62"),
        RuntimeError(f"Worker failed with error '{FULL}', please check the stack trace above for the root cause"),
        wrapped(RuntimeError("warming up failed"), torch.OutOfMemoryError(FULL)),
    ],
)
def test_each_library_s_way_of_saying_it_is_recognised(error):
    found = start_raising(error, "generator", setup_of(VLLM))
    assert isinstance(found, RunFailed) and "gpu_memory_utilization below 0.6" in str(found)


def test_the_error_of_a_vllm_rank_that_could_not_start_is_taken_from_the_log(capfd):
    def start(logged):
        with pytest.raises(RuntimeError) as failure, with_ranks_errors():
            os.write(1, f"(Worker_TP1 pid=7) ERROR [multiproc_executor.py:900] {logged}\n".encode())
            raise Exception("WorkerProc initialization failed due to an exception in a background process.")
        return start_raising(failure.value, "generator", setup_of(VLLM))

    assert isinstance(start(f"torch.OutOfMemoryError: {FULL}"), RunFailed)
    assert isinstance(start("ValueError: Free memory on device cuda:1 is less than desired"), Unexpected)


def test_vllm_without_room_for_its_cache_wants_a_larger_share():
    error = wrapped(BadInput("vLLM refuses"), ValueError("No available memory for the cache blocks. Try increasing"))
    assert "gpu_memory_utilization above 0.6" in str(start_raising(error, "generator", setup_of(VLLM)))


@pytest.mark.parametrize(
    "error",
    [
        ValueError(
            "Free memory on device cuda:0 (9.1/79.1 GiB) on startup is less than desired GPU memory utilization"
        ),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        MemoryError("out of memory"),
    ],
)
def test_other_errors_are_still_retried(error):
    assert isinstance(start_raising(error, "generator", setup_of(VLLM)), Unexpected)


@pytest.mark.parametrize("role", ["trainer", "reference", "generator"])
@pytest.mark.parametrize("backends", [[], [VLLM, "policy.backend=megatron"]])
def test_the_advice_may_be_given_on_resume_and_leaves_out_what_is_already_so(role, backends):
    def overrides_for(*overrides):
        error = start_raising(torch.OutOfMemoryError(FULL), role, setup_of(*backends, *overrides, colocated=True))
        return [each for each in remedies(error) if " " not in each]

    first = overrides_for()
    assert "policy.generation.colocated.offload=true" in first and all(each.startswith(OPERATIONAL) for each in first)
    assert not set(first) & set(overrides_for(*first))
