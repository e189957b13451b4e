"""vLLM's CPU worker, with nothing compiled and with the trainer's matrix product."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker

from stepwell.workers.models.linear import has_onednn, onednn_linear
from stepwell.workers.rollout.vllm.cpu.torch_platform import TorchCpuPlatform


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The sampler's helpers are compiled even in an eager engine, which takes long and needs a C++ compiler.
        torch.compiler.set_stance("force_eager")
        # On a CPU with AMX, vLLM would repack the weights for a kernel that the wheel lacks.
        utils.check_cpu_sgl_kernel = lambda n, k, dtype: False
        utils.cpu_unquantized_gemm = _linear
        TorchCpuPlatform.stop_spinning()
        super().__init__(*args, **kwargs)


def _linear(layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = onednn_linear if x.dtype == torch.float32 and has_onednn() else nn.functional.linear
    return product(x, weight, bias)
