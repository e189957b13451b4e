"""Tags each reply with its rewards."""

from stepwell.algorithms.advantages import group_members
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.sharding import even_ranges
from stepwell.environments.sources import Split
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


@phase("score", workers=("scorer",))
def score(run: Run, batch: KVBatchMeta) -> KVBatchMeta:
    return add_rewards(run, batch, "train")


def add_rewards(run: Run, batch: KVBatchMeta, split: Split) -> KVBatchMeta:
    """Scorers get whole groups, since a reward function may compare a group's replies."""
    groups = group_members(batch.tags["group"])
    shares = even_ranges(len(groups), run.fleet.sizes["scorer"])
    arguments = [(batch.subset(i for group in share for i in groups[group]), split) for share in shares]
    return KVBatchMeta.concat(run.fleet.call_each("scorer", "score", arguments))
