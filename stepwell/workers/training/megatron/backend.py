"""The Megatron trainer, at any layout."""

from collections.abc import Iterator, Sequence
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.configs.policy import OptimizerConfig, PolicyConfig
from stepwell.workers.models.compute import configure
from stepwell.workers.models.skeleton import build_skeleton
from stepwell.workers.training.collectives import max_over_ranks
from stepwell.workers.training.export import write_model
from stepwell.workers.training.megatron import cpu
from stepwell.workers.training.megatron.check import check_megatron, megatron_version
from stepwell.workers.training.megatron.checkpoint import State, load_checkpoint, take_snapshot
from stepwell.workers.training.megatron.groups import join_groups
from stepwell.workers.training.megatron.model import Stage
from stepwell.workers.training.megatron.optimizer import (
    apply_gradients,
    build_optimizer,
    local_state,
    step_counts,
    wrap_in_ddp,
)
from stepwell.workers.training.megatron.schedule import compute_logprobs, run_schedule
from stepwell.workers.training.megatron.weights import FlatShard, find_blocks, load_weights
from stepwell.workers.training.optimizer import MOMENTS
from stepwell.workers.training.protocol import Forward, LossFunction, Tokens
from stepwell.workers.training.snapshot import Snapshot, Staging, Verifier
from stepwell.workers.transfer.gather import whole_weight
from stepwell.workers.transfer.parking import Parking, release_cached_memory
from stepwell.workers.transfer.shards import Shard, Shards


class MegatronTrainer:
    """A `TrainerBackend`. With `trainable=False` it is the frozen starting model, and only gives logprobs.

    `model` is this rank's stage of a Megatron `GPTModel`, in the compute type. `optimizer` is Megatron's, and holds
    the master weights: after changing `model`'s own, call its `reload_model_params`. Nothing here uses `seed`,
    because there are no adapters to draw.
    """

    def __init__(
        self, model_dir: Path, policy: PolicyConfig, *, threads: int, trainable: bool = True, seed: int = 0
    ) -> None:
        check_megatron(model_dir, policy)
        self._model_dir, self._parallel = model_dir, policy.parallel
        self._compute = configure(policy, threads)
        if on_cpu := self._compute.device.type == "cpu":
            cpu.adapt_megatron()
        groups = join_groups(policy.parallel, self._compute.device)
        self._skeleton = build_skeleton(model_dir)
        self._shapes = {name: parameter.shape for name, parameter in self._skeleton.named_parameters()}
        self.model = Stage(self._skeleton, policy, self._compute, groups).requires_grad_(trainable)
        self.device, self.compute_dtype = self._compute.device, self._compute.dtype
        self._parked_weights = Parking(self.device, "changing" if trainable else "frozen")
        self._parked_moments, self._gradients = Parking(self.device, "changing"), Parking(self.device, "unneeded")
        self.replica: int = groups.dp.rank()
        self.is_leader: bool = self.model.post_process and groups.tp.rank() == groups.cp.rank() == 0
        self.optimizer: Any = None
        if trainable:
            if on_cpu:
                cpu.adapt_parameters(self.model)
            self._ddp = wrap_in_ddp(self.model)
            self.optimizer = build_optimizer(self._ddp)
            shards = local_state(self.optimizer, "param")
        else:
            shards = {parameter: FlatShard(0, parameter.detach().view(-1)) for parameter in self.model.parameters()}
        self._weights = find_blocks(self.model, self._shapes, shards)
        load_weights(model_dir, self._shapes, self._weights)
        if trainable:
            self.optimizer.quantize_and_sync_model_params_from_main_params()

    def logprobs(self, batch: Sequence[Tokens], forward: Forward, *, base_model: bool = False) -> list[Tensor]:
        if base_model and self.optimizer is not None:
            raise ValueError("Without adapters, a trainer does not keep its base model.")
        return compute_logprobs(self.model, self._compute, batch, forward)

    def train(
        self,
        batch: Sequence[Tokens],
        forward: Forward,
        loss: LossFunction,
        optimizer: OptimizerConfig,
        max_grad_norm: float | None,
    ) -> float:
        self._ddp.zero_grad_buffer()
        run_schedule(self.model, self._ddp, self._compute, batch, forward, loss)
        return apply_gradients(self.optimizer, optimizer, max_grad_norm)

    def shards(self, *, with_frozen: bool = False) -> Shards:
        return {name: Shard(shape, self._weights[name]) for name, shape in self._shapes.items()}

    def snapshot(self, staging: Staging) -> Snapshot:
        steps = max_over_ranks(max(map(int, step_counts(self.optimizer)), default=0))
        return take_snapshot(self._state(), steps, self._shapes, staging)

    def load(self, folder: Path, verifier: Verifier | None = None) -> None:
        if verifier:
            verifier.verify()
        steps = load_checkpoint(self._state(), self._shapes, folder)
        for count in step_counts(self.optimizer):
            count.fill_(steps)
        self.optimizer.quantize_and_sync_model_params_from_main_params()

    def export(self, folder: Path, *, adapter: bool = False, dtype: torch.dtype = torch.float32) -> None:
        if adapter:
            raise ValueError("This trainer has no adapters to export.")
        tensors: dict[str, Tensor] = dict(self._skeleton.named_parameters())
        write_model(tensors, self._full_tensor, dist.get_rank() == 0, self._model_dir, folder, dtype)

    def keep_on_gpu(self, *, weights: bool, optimizer: bool) -> None:
        parameters = list(self.model.parameters())
        if self.optimizer is not None:
            self._gradients.place((parameter.main_grad for parameter in parameters), optimizer)
            self._parked_moments.place((each for key in MOMENTS for each in self._local(key)), optimizer)
        self._parked_weights.place(chain(parameters, self._local("param")), weights)
        if not (weights and optimizer):
            release_cached_memory(self.device)

    def describe(self) -> dict[str, str]:
        description = self._compute.describe() | {"megatron": megatron_version()}
        if self.model.config.transformer_impl != "local":
            description["transformer_engine"] = metadata.version("transformer-engine")
        if layout := self._parallel.model_dump(exclude_defaults=True):
            description["layout"] = ", ".join(f"{key}={value}" for key, value in layout.items())
        return description

    def _full_tensor(self, name: str) -> Tensor:
        return whole_weight(Shard(self._shapes[name], self._weights[name]), torch.float32, self.device)

    def _state(self) -> State:
        states = {key: local_state(self.optimizer, key) for key in MOMENTS}
        moments = {f"{key}.": find_blocks(self.model, self._shapes, state) for key, state in states.items()}
        return {"": self._weights} | moments

    def _local(self, key: str) -> Iterator[Tensor]:
        if self.optimizer is not None:
            yield from (shard.values for shard in local_state(self.optimizer, key).values())
