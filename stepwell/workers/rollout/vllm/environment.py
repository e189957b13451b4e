"""What vLLM reads from environment variables. Its worker processes inherit them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stepwell.workers.rollout.vllm.cpu import SWITCH

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def prepare_import() -> None:
    """Comes before vllm is imported, which is when it chooses its platform."""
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
    # On a CPU it warns of native libraries that would not help the plugin.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if on_cpu else "WARNING")
    if on_cpu:
        # vLLM takes an empty list of GPUs, which Ray sets, as a promise of one, and would then use Triton.
        os.environ.update({SWITCH: "1", "CUDA_VISIBLE_DEVICES": "-1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"})


@contextmanager
def on_loopback() -> Iterator[None]:
    """For the engine's process groups. Those that this process joins later may have to reach other nodes."""
    before = {name: os.environ[name] for name in _INTERFACES if name in os.environ}
    os.environ.update(dict.fromkeys(_INTERFACES, "lo"))
    try:
        yield
    finally:
        for name in _INTERFACES:
            del os.environ[name]
        os.environ.update(before)
