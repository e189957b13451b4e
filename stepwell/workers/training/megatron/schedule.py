"""Runs a batch through Megatron's forward-backward schedules."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from stepwell.algorithms.sampling import Logprobs
from stepwell.workers.models.compute import Compute
from stepwell.workers.training.collectives import max_over_ranks
from stepwell.workers.training.context_parallel import RowShard
from stepwell.workers.training.data import MicroBatch, build_micro_batch, plan_micro_batches
from stepwell.workers.training.megatron.logprobs import score
from stepwell.workers.training.megatron.model import Stage
from stepwell.workers.training.protocol import Forward, LossFunction, Tokens
from stepwell.workers.training.scores import join_scores


@torch.no_grad()
def compute_logprobs(model: Stage, compute: Compute, batch: Sequence[Tokens], forward: Forward) -> list[Tensor]:
    lengths = [len(sample.reply_ids) for sample in batch]
    joined = torch.empty(sum(lengths), device=compute.device)
    replies = joined.split(lengths)

    def keep(samples: Sequence[int], logprobs: Logprobs) -> Tensor:
        for sample, values in zip(samples, logprobs.truncated.split([lengths[i] for i in samples]), strict=True):
            replies[sample].copy_(values)
        return joined.new_zeros(())

    run_schedule(model, model, compute, batch, forward, keep)
    if batch and (stages := model.pp_group.size()) > 1:
        dist.broadcast(joined, group=model.pp_group, group_src=stages - 1)
    return list(joined.cpu().split(lengths))


def run_schedule(
    model: Stage, wrapped: nn.Module, compute: Compute, batch: Sequence[Tokens], forward: Forward, loss: LossFunction
) -> None:
    """Runs backward passes too if gradients are enabled. `wrapped` must then be the DDP wrapper of `model`."""
    plans = plan_micro_batches(batch, forward.micro_batch_tokens, packed=True, whole_groups=forward.whole_groups)
    # Experts serve the tokens of all replicas, so those that are done early go on with dummy micro-batches.
    plans += [[]] * (max_over_ranks(max(len(plans), 1)) - len(plans))
    parts = model.cp_group.size() * (model.tp_group.size() if model.config.sequence_parallel else 1)
    micro_batches = (build_micro_batch(batch, plan, True, parts, compute) for plan in plans)
    get_forward_backward_func()(
        forward_step_func=partial(_forward, model, forward, loss),
        data_iterator=(each.trained_only(batch) for each in micro_batches)
        if torch.is_grad_enabled()
        else micro_batches,
        model=wrapped,
        num_microbatches=len(plans),
        seq_length=forward.micro_batch_tokens,
        micro_batch_size=1,
        forward_only=not torch.is_grad_enabled(),
    )


def _forward(
    model: Stage, forward: Forward, loss: LossFunction, micro_batches: Iterator[MicroBatch], wrapped: nn.Module
) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """This stage's output, and what the last stage does with it."""
    micro, context = next(micro_batches), model.cp_group
    shard = RowShard(micro, context, context)  # Megatron does its own split for sequence parallelism

    def finish(hidden: Tensor) -> tuple[Tensor, int, None]:
        scored, sources = shard.targets()
        logprobs = score(model, hidden, sources, micro.targets[scored], forward)
        if context.size() > 1:
            logprobs = join_scores(logprobs, scored, len(micro.targets), context)
        logprobs = micro.for_all_tokens(logprobs)
        return loss(micro.samples, logprobs) if micro.samples else 0 * logprobs.full.sum(), 0, None

    return wrapped(shard.ids, shard.positions, shard.attend), finish
