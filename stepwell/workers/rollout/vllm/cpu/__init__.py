"""Runs vLLM's GPU wheel on a CPU, by supplying in plain torch the kernels that the wheel lacks.

Every vLLM in this environment imports this file, so it imports nothing heavy.
"""

import os

SWITCH = "STEPWELL_VLLM_ON_CPU"


def platform() -> str | None:
    """The entry point that vLLM asks for a platform."""
    return f"{__name__}.torch_platform.TorchCpuPlatform" if os.environ.get(SWITCH) == "1" else None
