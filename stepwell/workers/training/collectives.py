"""Collectives. The backward pass of each collective is its adjoint."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Collective = Callable[[Tensor, ProcessGroup], Tensor]


def ensure_process_group(ranks: int, device: torch.device) -> None:
    """A lone rank gets a default process group if it has none, as FSDP and Megatron need one."""
    if ranks == 1 and not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    if not dist.is_initialized() or dist.get_world_size() != ranks:
        raise RuntimeError(f"This layout needs a default process group of {ranks} ranks.")


def max_over_ranks(count: int) -> int:
    """The largest of all ranks' counts."""
    counts = torch.tensor(count)
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return int(counts)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, collective: Collective, adjoint: Collective) -> Tensor:
        ctx.group, ctx.adjoint = group, adjoint
        return collective(tensor.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.adjoint(gradient.contiguous(), ctx.group), None, None, None


def _sum(tensor: Tensor, group: ProcessGroup) -> Tensor:
    output = tensor.clone()
    dist.all_reduce(output, group=group)
    return output


def _gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    output = tensor.new_empty(len(tensor) * group.size(), *tensor.shape[1:])
    dist.all_gather_single(output, tensor, group=group)
    return output


def _scatter(tensor: Tensor, group: ProcessGroup) -> Tensor:
    output = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    dist.reduce_scatter_single(output, tensor, group=group)
    return output


def _exchange(tensor: Tensor, group: ProcessGroup) -> Tensor:
    output = torch.empty_like(tensor)
    dist.all_to_all_single(output, tensor, group=group)
    return output


def _differentiable(collective: Collective, adjoint: Collective) -> Collective:
    """torch's own differentiable collectives are deprecated, and their successors are private."""
    return lambda tensor, group: _Function.apply(tensor, group, collective, adjoint)


all_reduce = _differentiable(_sum, _sum)
all_gather = _differentiable(_gather, _scatter)
"""Joins the ranks' tensors along the first dimension."""
reduce_scatter = _differentiable(_scatter, _gather)
"""This rank's part of the sum, along the first dimension."""
all_to_all = _differentiable(_exchange, _exchange)
"""Sends `tensor[i]` to rank `i`, and stacks what arrives."""
