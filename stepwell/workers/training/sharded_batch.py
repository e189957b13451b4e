"""A batch on one rank of a trainer group. Every rank plans the same shards, and reads only its own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from stepwell.algorithms.sharding import plan_shards
from stepwell.workers.training.process_group import DistributedRanks
from stepwell.workers.training.protocol import TrainerBackend
from stepwell.workers.training.sample import Sample, SampleMeta


@dataclass(frozen=True)
class ShardedBatch:
    """All ranks make each call together. Samples are named by their position in `metas`."""

    backend: TrainerBackend
    metas: Sequence[SampleMeta]
    read: Callable[[list[int]], list[Sample]]

    @classmethod
    def of(cls, backend: TrainerBackend, samples: Sequence[Sample]) -> Self:
        """For samples that every rank holds."""
        generated = [len(s.reply_ids) if s.is_generated is None else int(sum(s.is_generated)) for s in samples]
        metas = [
            SampleMeta(s.group, len(s.prompt_ids), len(s.reply_ids), count, s.advantage)
            for s, count in zip(samples, generated, strict=True)
        ]
        return cls(backend, metas, lambda shard: [samples[i] for i in shard])

    def own_shard(self, positions: Iterable[int] | None = None, *, may_split: bool = True) -> dict[int, Sample]:
        """Reads this replica's share of the samples at `positions`, or of all. If one rank can't, all raise."""
        ranks, chosen = DistributedRanks(), list(range(len(self.metas)) if positions is None else positions)
        replicas = sum(ranks.gather(self.backend.is_leader))
        groups, prompts, replies, *_ = zip(*(self.metas[i] for i in chosen), strict=True)
        shards = plan_shards(groups, prompts, replies, replicas, may_split=may_split)
        own = [chosen[i] for i in shards[self.backend.replica]]
        return dict(zip(own, ranks.agree(lambda: self.read(own)), strict=True))
