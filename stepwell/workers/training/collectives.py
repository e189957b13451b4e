"""What ranks do together. The backward pass of each collective is its adjoint."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from stepwell.workers.models.packed import Attend

Collective = Callable[[Tensor, ProcessGroup], Tensor]


def join_world(ranks: int, device: torch.device) -> None:
    """A lone rank gets a default process group if it has none, as FSDP and Megatron need one."""
    if ranks == 1 and not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    if not dist.is_initialized() or dist.get_world_size() != ranks:
        raise RuntimeError(f"This layout needs a default process group of {ranks} ranks.")


def most(count: int) -> int:
    """The largest of all ranks' counts."""
    counts = torch.tensor(count)
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return int(counts)


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return _differentiable(tensor, group, _sum, _sum)


def all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Joins the ranks' tensors along the first dimension."""
    return _differentiable(tensor, group, _gather, _scatter)


def reduce_scatter(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """This rank's part of the sum, along the first dimension."""
    return _differentiable(tensor, group, _scatter, _gather)


def all_to_all(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Sends `tensor[i]` to rank `i`, and stacks what arrives."""
    return _differentiable(tensor, group, _exchange, _exchange)


def ulysses(
    attend: Attend, group: ProcessGroup, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Trades some tokens of all heads for all tokens of some heads, attends, and trades back."""
    ranks = group.size()
    if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)

    def by_heads(tensor: Tensor) -> Tensor:
        return all_to_all(torch.unflatten(tensor, 1, (ranks, -1)).transpose(0, 1), group).flatten(0, 1)

    output = attend(layer, by_heads(query), by_heads(key), by_heads(value), scale)
    return all_to_all(torch.unflatten(output, 0, (ranks, -1)), group).transpose(0, 1).flatten(1, 2)


def _differentiable(tensor: Tensor, group: ProcessGroup, collective: Collective, adjoint: Collective) -> Tensor:
    output: Tensor = _Function.apply(tensor, group, collective, adjoint)
    return output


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
