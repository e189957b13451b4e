"""Host memory that a GPU copies to and from at full speed."""

import weakref

import torch
from torch import Tensor


def host_buffer(size: int, device: torch.device) -> Tensor:
    """`size` bytes of main memory, pinned if `device` is a GPU. Pinning is slow, so keep the buffer."""
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    if device.type == "cuda" and size:
        # torch's own pinned allocator would round the size up to a power of two.
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), size, 0))
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer


def synchronize(device: torch.device) -> None:
    """Waits for the copies and kernels that were queued on the current stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
