"""Methods that vLLM mixes into its worker on each tensor-parallel rank.

They return stepwell's errors in a list. Between processes, vLLM keeps only the text of one that is raised or returned.
"""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.utils.nccl import unpinned_nccl_env

from stepwell.configs.policy import PolicyConfig
from stepwell.errors import DataLost, RunFailed, StepwellError
from stepwell.processes.environment import temporary_environment
from stepwell.workers.rollout.vllm.kept import ShardCopies
from stepwell.workers.rollout.vllm.weights import Converter
from stepwell.workers.transfer.parking import release_cached_memory
from stepwell.workers.transfer.receiver import open_route
from stepwell.workers.transfer.routes import Route


class WorkerExtension:
    """An update keeps every parameter's address, which CUDA graphs hold, and redoes what vLLM derives from it."""

    def open_route(
        self: Any, routes: Sequence[Route], interfaces: Mapping[str, str], model_dir: Path, policy: PolicyConfig
    ) -> list[StepwellError]:
        if not hasattr(self, "_converter"):
            self._converter = Converter(model_dir, policy, self.device, self.model_config.dtype)
        try:
            # For deterministic kernels vLLM pins NCCL's settings. The trainer has not, and such a group would hang.
            with temporary_environment(interfaces), unpinned_nccl_env():
                self._receiver = open_route(routes[self.rank], self.device)
        except StepwellError as error:
            return [error]
        return []

    def begin_update(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            start_reload(self.get_model())

    def receive_buckets(self: Any, version: str) -> list[StepwellError]:
        try:
            with closing(self._receiver.receive(version)) as tensors:
                try:
                    for bucket in self._converter.buckets(tensors):
                        self.load_bucket(bucket)
                except Exception:
                    # vLLM reads its ranks' replies in order, and over NCCL the others would wait for this one.
                    with suppress(DataLost):
                        deque(tensors, maxlen=0)
                    raise
        except StepwellError as error:
            return [error]
        return []

    @torch.no_grad()
    def load_bucket(self: Any, bucket: dict[str, Tensor]) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(bucket.items())

    def end_update(self: Any) -> list[StepwellError]:
        try:
            with set_current_vllm_config(self.vllm_config):
                finish_reload(self.get_model(), self.model_config, self.device)
        except RuntimeError as error:
            if "the update did not load" not in str(error):
                raise
            return [RunFailed(f"The trainer's weights do not cover vLLM's model: {error}")]
        return []

    def save_shard(self: Any, key: int) -> None:
        if not hasattr(self, "_shard_copies"):
            self._shard_copies = ShardCopies(self.get_model(), self.device)
        self._shard_copies.save(key)

    @torch.no_grad()
    def restore_shard(self: Any, key: int) -> None:
        tensors = self._shard_copies.tensors(key)
        with set_current_vllm_config(self.vllm_config):
            reload_weights_from_iterator(self.vllm_config, self.get_model(), tensors, is_checkpoint_format=False)

    def drop_shard(self: Any, key: int) -> None:
        self._shard_copies.drop(key)

    def attention_backends(self: Any) -> list[str]:
        layers = get_layers_from_vllm_config(self.vllm_config, AttentionLayerBase)  # type: ignore[type-abstract]
        return [layer.get_attn_backend().get_name() for layer in layers.values()]

    def release_cached_memory(self: Any) -> None:
        release_cached_memory(self.device)

    def end_with_parent(self) -> None:
        """vLLM's own watch only asks a rank to stop, which one that waits in a collective never hears."""

        def watch() -> None:
            if parent := multiprocessing.parent_process():
                parent.join()
                os._exit(1)

        threading.Thread(target=watch, daemon=True).start()
