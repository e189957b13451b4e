"""Converts between torch tensors and the raw bytes of the data plane."""

import warnings
from typing import Any

import numpy as np
import torch

from stepwell.dataplane.weights import RawTensor


def to_raw(name: str, tensor: torch.Tensor) -> RawTensor:
    # After `Tensor.numpy`, the tensor's storage could never be resized again, and so never be offloaded.
    data: Any = np.from_dlpack(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8))
    return RawTensor(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def from_raw(raw: RawTensor) -> torch.Tensor:
    """A tensor that shares the memory of `raw`, and must not be written to."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        data = torch.frombuffer(raw.data, dtype=getattr(torch, raw.dtype))
    return data.view(raw.shape)
