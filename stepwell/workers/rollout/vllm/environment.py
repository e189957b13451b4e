"""What vLLM reads from environment variables. Its worker processes inherit them."""

import os

import torch

from stepwell.workers.rollout.vllm.cpu import SWITCH


def prepare_import() -> None:
    """Call this before importing vllm, which chooses its platform on import."""
    on_cpu = not torch.cuda.is_available()
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        # In this process, the scheduler sees all requests of a call at once, and tensors reach the engine unpickled.
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_RELOAD_MODE="direct",
    )
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    # On a CPU, vLLM warns of native libraries that would not help the plugin.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if on_cpu else "WARNING")
    if on_cpu:
        # vLLM takes an empty list of GPUs, which Ray sets, as a promise of one, and would then use Triton.
        os.environ.update({SWITCH: "1", "CUDA_VISIBLE_DEVICES": "-1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"})
