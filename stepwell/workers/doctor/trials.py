"""Tries the devices, or a trainer and a generator that share one. Each trial is a program, since it may crash.

python -m stepwell.workers.doctor.trials FOLDER devices
python -m stepwell.workers.doctor.trials FOLDER backends TRAINER GENERATOR
"""

import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from stepwell.configs.policy import OptimizerConfig, PolicyConfig, SamplingConfig
from stepwell.errors import RunFailed
from stepwell.records.files import hashed_file
from stepwell.records.ranks import Ranks
from stepwell.workers.doctor.tiny_model import save_random_model
from stepwell.workers.rollout.backends import build_generator
from stepwell.workers.rollout.protocol import GeneratorBackend, Request
from stepwell.workers.training.backends import trainer_class
from stepwell.workers.training.fingerprint import fingerprint
from stepwell.workers.training.protocol import Forward, TrainerBackend
from stepwell.workers.training.sample import Sample
from stepwell.workers.training.sender import WeightSender
from stepwell.workers.training.snapshot import Destination, Staging

_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.1}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
"""vLLM's attention kernels have no smaller heads."""
_REQUESTS = [Request(range(5, 45), range(4), 16), Request([1, 50, 60], range(4, 8), 16)]
_FORWARD = Forward(SamplingConfig(), micro_batch_tokens=128, logprob_chunk_size=32)
_ADAMW = OptimizerConfig(lr=1e-2)
"""Large enough for stale weights to show."""
_MAX_PROB_ERROR = 1.1

_generator: list[GeneratorBackend] = []


def try_devices(folder: Path) -> dict[str, Any]:
    """Also writes the model for the other trials."""
    save_random_model(folder / "model", "qwen3", 0, **_SIZES, **_HEADS)
    if not (count := torch.cuda.device_count() * torch.cuda.is_available()):
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        return {"gpus": 0, "detail": f"torch, {build}, sees no GPU; {torch.backends.cpu.get_cpu_capability()}"}
    for index in range(count):
        ones = torch.ones(64, 64, dtype=torch.bfloat16, device=f"cuda:{index}")
        _expect(bool((ones @ ones == 64).all()), f"GPU {index} multiplies wrongly in bfloat16")
    major, minor = torch.cuda.get_device_capability()
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    detail = f"torch sees {count} of compute capability {major}.{minor}; CUDA {torch.version.cuda}, NCCL {nccl}"
    return {"gpus": count, "capability": major, "detail": detail}


def try_backends(folder: Path, trainer_name: str, generator_name: str) -> dict[str, Any]:
    """Two colocated steps that take turns on the device, and then the second once more from a checkpoint."""
    generation: dict[str, Any] = {"backend": generator_name}
    if generator_name == "vllm":
        generation["vllm_cfg"] = {"gpu_memory_utilization": 0.3}
    policy = PolicyConfig.model_validate({"model_name": "tiny", "backend": trainer_name, "generation": generation})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process,
        tempfile.TemporaryDirectory(dir=folder) as checkpoint,
    ):
        starting = other_process.submit(_start_generator, folder / "model", policy)
        if torch.cuda.is_available():
            starting.result()  # vLLM measures the GPU's free memory as it starts
        exact = policy.model_copy(update={"deterministic": True})
        trainer = trainer_class(exact)(folder / "model", exact, threads=1)
        starting.result()
        turns = _Turns(trainer, other_process)
        first = _train(trainer, turns.sample())
        trainer.snapshot(Staging())(Destination(Path(checkpoint), hashed_file, torch.distributed.group.WORLD))
        batch = turns.sample()
        error, second = _prob_error(trainer, batch), _train(trainer, batch)
        _expect(first != second, "an update left the weights as they were")
        _expect(error < _MAX_PROB_ERROR, f"after a sync, generator and trainer disagree by a factor of {error:.3f}")
        trainer.load(Path(checkpoint))
        _expect(_fingerprint(trainer) == first, "a checkpoint loaded as other weights than were saved")
        _expect(_train(trainer, batch) == second, "the same update gave other bits, so recovery would not be exact")
    return {"detail": f"update, offload, sync, checkpoint and exact replay; probabilities agree to {error - 1:.1e}"}


class _Turns:
    def __init__(self, trainer: TrainerBackend, other_process: Executor) -> None:
        self._trainer, self._other_process = trainer, other_process
        self._sender = WeightSender(Ranks(), trainer.device, trainer.compute_dtype)
        self._generator("open_routes", [self._sender.listen("127.0.0.1", ipc=True, broadcast=False).ipc]).result()

    def sample(self) -> list[Sample]:
        """Begins and ends with the trainer alone on the device."""
        self._trainer.keep_on_gpu(weights=True, optimizer=False)
        self._generator("wake", with_cache=False).result()
        receiving = self._generator("receive_weights", "")
        try:
            self._sender.send("", self._trainer.shards())
        finally:
            receiving.result()  # its error says more
        self._trainer.keep_on_gpu(weights=False, optimizer=False)
        self._generator("wake", with_cache=True).result()
        groups = self._generator("generate", _REQUESTS, _FORWARD.sampling, ()).result()
        self._generator("sleep").result()
        self._trainer.keep_on_gpu(weights=True, optimizer=True)
        return [Sample(i, _REQUESTS[i].prompt_ids, r.ids, r.logprobs) for i, group in enumerate(groups) for r in group]

    def _generator(self, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._other_process.submit(_call_generator, method, *args, **kwargs)


def _start_generator(model: Path, policy: PolicyConfig) -> None:
    _generator.append(build_generator(model, policy, threads=1, can_sleep=True))
    _generator[0].sleep()


def _call_generator(method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(_generator[0], method)(*args, **kwargs)


def _train(trainer: TrainerBackend, batch: list[Sample]) -> str:
    trainer.train(batch, _FORWARD, lambda _, logprobs: -logprobs.full.sum(), _ADAMW, 1.0)
    return _fingerprint(trainer)


def _fingerprint(trainer: TrainerBackend) -> str:
    return fingerprint(trainer.shards(), "sum", Ranks(), trainer.device)


def _prob_error(trainer: TrainerBackend, batch: list[Sample]) -> float:
    sampled = torch.tensor([logprob for sample in batch for logprob in sample.sampler_logprobs or ()])
    return float((torch.cat(trainer.logprobs(batch, _FORWARD)) - sampled).abs().double().exp().mean())


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RunFailed(otherwise)


def _main(folder: str, trial: str, *backends: str) -> None:
    found = try_devices(Path(folder)) if trial == "devices" else try_backends(Path(folder), *backends)
    (Path(folder) / "result.json").write_text(json.dumps(found))


if __name__ == "__main__":
    _main(*sys.argv[1:])
