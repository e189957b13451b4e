"""One GRPO update, on any trainer backend and any number of ranks. All ranks make each call together."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwell.algorithms.losses import token_weights
from stepwell.algorithms.sharding import plan_shards
from stepwell.configs.algorithm import UpdateSettings
from stepwell.configs.policy import SamplingConfig
from stepwell.workers.training.objective import Objective, TokenLoss, grpo_loss
from stepwell.workers.training.process_group import DistributedRanks
from stepwell.workers.training.protocol import Forward, TrainerBackend
from stepwell.workers.training.sample import Sample
from stepwell.workers.training.survey import Surveyed, Whitening, survey


class SampleMeta(NamedTuple):
    """What every rank knows of every sample."""

    group: int
    prompt_length: int
    reply_length: int
    generated: int
    """The reply's tokens that are the model's own."""
    advantage: float | None


def outline_of(samples: Sequence[Sample]) -> list[SampleMeta]:
    generated = [len(s.reply_ids) if s.is_generated is None else int(sum(s.is_generated)) for s in samples]
    return [
        SampleMeta(s.group, len(s.prompt_ids), len(s.reply_ids), count, s.advantage)
        for s, count in zip(samples, generated, strict=True)
    ]


def update(
    backend: TrainerBackend, samples: Sequence[Sample], settings: UpdateSettings, loss: TokenLoss | None = None
) -> dict[str, float]:
    """For a batch that every rank holds whole."""
    return update_shard(backend, outline_of(samples), lambda shard: [samples[i] for i in shard], settings, loss)


def update_shard(
    backend: TrainerBackend,
    batch: Sequence[SampleMeta],
    fetch: Callable[[list[int]], list[Sample]],
    settings: UpdateSettings,
    loss: TokenLoss | None = None,
) -> dict[str, float]:
    """Trains on a step's batch, of which each rank fetches its own shard. `loss` replaces GRPO's.

    `loss`, `kl_penalty` and `grad_norm` are means over the optimizer calls that were made. The other
    metrics are means over the tokens that went through the model.
    """
    ranks, size = DistributedRanks(), settings.global_batch_size or max(len(batch), 1)
    needs_all = bool(loss or settings.loss.reference_policy_kl_penalty)
    forward = Forward(settings.sampling, settings.micro_batch_tokens, settings.logprob_chunk_size)
    metrics, whitening = {"loss": 0.0, "grad_norm": 0.0, "lr": settings.optimizer.lr}, None
    if settings.seq_logprob_error_threshold or settings.loss.use_kl_in_reward:
        surveyed = _survey_all(backend, batch, fetch, settings, forward)
        kept = {
            i: each for i, each in surveyed.items() if each.error <= (settings.seq_logprob_error_threshold or math.inf)
        }
        batch = [each if i in kept else each._replace(advantage=None) for i, each in enumerate(batch)]
        metrics["mismatch_masked_rate"] = (len(surveyed) - len(kept)) / len(batch)
        whitening = Whitening.of(list(kept.values())) if settings.loss.use_kl_in_reward else None
    starts = range(0, len(batch), size)
    calls = [_weigh(batch, range(len(batch))[at : at + size], settings, needs_all) for at in starts]
    if not (calls := list(filter(None, calls))):
        return metrics
    shards = [own_shard(backend, batch, list(weights)) for weights in calls]
    fetched = ranks.agree(lambda: [fetch(shard) for shard in shards])
    objectives = [
        Objective(samples, [weights[i] for i in shard], settings, loss or grpo_loss, whitening)
        for samples, weights, shard in zip(fetched, calls, shards, strict=True)
    ]
    # The first call still sees the old policy, so only the later ones need a pass of their own.
    for objective in objectives[1:]:
        objective.old_logprobs = backend.logprobs(objective.samples, forward)
    norms = [
        backend.train(objective.samples, forward, objective, settings.optimizer, settings.max_grad_norm)
        for objective in objectives
    ]
    own = [(name, float(total)) for each in objectives for name, total in each.sums.items() if backend.is_leader]
    sums = [pair for part in ranks.gather(own) for pair in part]
    tokens = sum(batch[i].generated for weights in calls for i in weights)
    metrics["grad_norm"] = fmean(norms)
    for name in dict(sums):
        count = len(calls) if name in ("loss", "kl_penalty") else tokens
        metrics[name] = sum(total for each, total in sums if each == name) / count
    return metrics


def _survey_all(
    backend: TrainerBackend,
    batch: Sequence[SampleMeta],
    fetch: Callable[[list[int]], list[Sample]],
    settings: UpdateSettings,
    forward: Forward,
) -> dict[int, Surveyed]:
    if not (scored := [i for i, each in enumerate(batch) if each.advantage is not None]):
        return {}
    shard = own_shard(backend, batch, scored)
    samples = DistributedRanks().agree(lambda: fetch(shard))
    found = zip(shard, samples, backend.logprobs(samples, forward), strict=True)
    own = {i: survey(sample, old, settings) for i, sample, old in found if backend.is_leader}
    return {i: each for part in DistributedRanks().gather(own) for i, each in part.items()}


def _weigh(batch: Sequence[SampleMeta], part: range, settings: UpdateSettings, needs_all: bool) -> dict[int, float]:
    """The samples of one optimizer call that must go through the model, and the weight of their tokens."""
    scored = [i for i in part if batch[i].advantage is not None]
    # Weights come first: a skipped group's tokens stay in the denominator.
    weights = token_weights([batch[i].generated for i in scored], settings.loss)
    needed = {batch[i].group for i in scored if batch[i].advantage != 0 or needs_all}
    return {i: weight for i, weight in zip(scored, weights, strict=True) if batch[i].group in needed}


def own_shard(
    backend: TrainerBackend, batch: Sequence[SampleMeta], chosen: Sequence[int], *, may_split: bool = True
) -> list[int]:
    """This replica's share of the `chosen` samples."""
    replicas = sum(DistributedRanks().gather(backend.is_leader))
    groups, prompts, replies, *_ = zip(*(batch[i] for i in chosen), strict=True)
    return [chosen[i] for i in plan_shards(groups, prompts, replies, replicas, may_split=may_split)[backend.replica]]


def reference_logprobs(
    backend: TrainerBackend, samples: Sequence[Sample], settings: UpdateSettings
) -> list[NDArray[np.float32]]:
    """Each reply's logprobs for the KL term, which top-k and top-p do not truncate, and adapters don't touch."""
    sampling = SamplingConfig(temperature=settings.sampling.temperature)
    forward = Forward(sampling, settings.micro_batch_tokens, settings.logprob_chunk_size)
    return [logprobs.numpy() for logprobs in backend.logprobs(samples, forward, base_model=True)]
