"""Where a rank's part of a tensor lies in the whole. A plain tensor is its own only part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """All-gathers a sharded tensor. All ranks call this together."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        on_device: Any = tensor.to(tensor.device_mesh.device_type)
        # One dimension of the mesh at a time, because torch logs a warning about doing both at once.
        tensor = on_device.redistribute(placements=[Replicate(), *tensor.placements[1:]]).full_tensor()
    return tensor


def local_ranges(tensor: Tensor) -> list[range]:
    """The indices that this rank holds, for each dimension."""
    spans = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        # FSDP splits what tensor parallelism has split, so the innermost dimension of the mesh cuts first.
        for axis in reversed(range(mesh.ndim)):
            dim = tensor.placements[axis].dim  # type: ignore[attr-defined]
            size = -(-len(spans[dim]) // mesh.size(axis))
            spans[dim] = spans[dim][size * mesh.get_local_rank(axis) :][:size]
    return spans


@torch.no_grad()
def copy_into_shard(tensor: Tensor, source: Any, spans: Sequence[range] | None = None) -> None:
    """Copies in what this rank holds of `source`, which covers `spans` of the whole, or by default all of it."""
    spans = spans or [range(size) for size in tensor.shape]
    held = local_ranges(tensor)
    common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, spans, strict=True)]

    def within(outer: Sequence[range]) -> tuple[slice, ...]:
        return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(common, outer, strict=True))

    if all(common):
        local(tensor)[within(held)].copy_(source[within(spans) or ...])
