"""Converts between torch tensors and the raw bytes of the data plane."""

import warnings
from collections.abc import Iterable

import torch
import xxhash

from stepwell.dataplane.weights import RawTensor
from stepwell.records.ranks import Ranks


def to_raw(name: str, tensor: torch.Tensor) -> RawTensor:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return RawTensor(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def from_raw(raw: RawTensor) -> torch.Tensor:
    """A tensor that shares the memory of `raw`, and must not be written to."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        data = torch.frombuffer(raw.data, dtype=getattr(torch, raw.dtype))
    return data.view(raw.shape)


def fingerprint(weights: Iterable[tuple[str, torch.Tensor]], ranks: Ranks) -> str:
    """A hash of every name and every bit, the same for any number of ranks."""
    digests = ranks.share(lambda item: item[0].encode() + xxhash.xxh3_128_digest(to_raw(*item).data.data), weights)
    return xxhash.xxh3_64_hexdigest(b"".join(digests))
