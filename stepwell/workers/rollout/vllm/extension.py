"""Methods that vLLM mixes into its worker on each tensor-parallel rank."""

import multiprocessing
import os
import threading
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


class WorkerExtension:
    """An update keeps every parameter's address, which CUDA graphs hold, and redoes what vLLM derives from it."""

    def begin_update(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            start_reload(self.get_model())

    @torch.no_grad()
    def load_bucket(self: Any, bucket: dict[str, Tensor]) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(bucket.items())

    def end_update(self: Any) -> str | None:
        """Returns vLLM's message if a parameter was left out. An exception would lose its type between processes."""
        try:
            with set_current_vllm_config(self.vllm_config):
                finish_reload(self.get_model(), self.model_config, self.device)
        except RuntimeError as error:
            if "the update did not load" not in str(error):
                raise
            return str(error)
        return None

    def end_with_parent(self) -> None:
        """vLLM's own watch only asks a rank to stop, which one that waits in a collective never hears."""

        def watch() -> None:
            if parent := multiprocessing.parent_process():
                parent.join()
                os._exit(1)

        threading.Thread(target=watch, daemon=True).start()
