"""Tags each reply with its rewards."""

from collections.abc import Sequence

from stepwell.algorithms.advantages import group_members
from stepwell.algorithms.sharding import even_ranges
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.environments.reward_logs import is_metric_tag
from stepwell.environments.sources import Split
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


@phase("score", workers=("scorer",))
def score(run: Run, batch: KVBatchMeta) -> KVBatchMeta:
    return add_rewards(run, batch, "train")


def add_rewards(run: Run, batch: KVBatchMeta, split: Split) -> KVBatchMeta:
    """Scorers get whole groups, since a reward function may compare a group's replies."""
    groups = group_members(batch.tags["group"])
    parts = even_ranges(len(groups), run.fleet.scorers.size)
    shards = [batch.subset(i for group in part for i in groups[group]) for part in parts]
    return join_scored(run.fleet.scorers.map(lambda scorer, shard: scorer.score(shard, split), shards))


def join_scored(parts: Sequence[KVBatchMeta]) -> KVBatchMeta:
    """Joins scored batches, though a reward may have logged a metric in only some of them."""
    logged = sorted({tag for part in parts for tag in part.tags if is_metric_tag(tag)})
    return KVBatchMeta.concat([p.with_tags({tag: p.tags.get(tag, [None] * len(p)) for tag in logged}) for p in parts])


def without_metrics(batch: KVBatchMeta) -> KVBatchMeta:
    """What rewards log, such as their own timings, must not enter a sealed batch's digest."""
    tags = {tag: values for tag, values in batch.tags.items() if not is_metric_tag(tag)}
    return KVBatchMeta(batch.keys, batch.columns, batch.prompt_lengths, batch.reply_lengths, tags)
