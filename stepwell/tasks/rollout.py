"""Samples replies from a policy version: to a step's prompts, or to the validation rows."""

from collections.abc import Sequence

from stepwell.algorithms.seeds import derive_seed
from stepwell.algorithms.sharding import even_ranges
from stepwell.configs.policy import SamplingConfig
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.environments.sources import Split
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.tasks.score import add_rewards, join_scored
from stepwell.workers.actors.messages import GroupRequest

_VALIDATION_ROWS_PER_CALL = 256


@phase("rollout", workers=("generator",))
def rollout(run: Run, step: int, version: Version, groups: range, group_size: int) -> KVBatchMeta:
    """`groups` counts the step's prompts from 0. A second draw for the same step goes on from the first."""
    seed, rows = run.recipe.algorithm.seed, run.plan.train_rows(step, groups)
    requests = [
        GroupRequest(group, row, [derive_seed(seed, "rollout", step, group, i) for i in range(group_size)])
        for group, row in zip(groups, rows, strict=True)
    ]
    run.publisher.sync(version)
    return _generate(run, version, "train", requests, run.recipe.policy.generation.sampling)


def score_validation_rows(run: Run, version: Version) -> KVBatchMeta:
    """Scored replies, with a group for each row."""
    run.publisher.sync(version)
    seed, count = run.recipe.algorithm.seed, run.recipe.algorithm.val_num_generations_per_prompt
    sampling = run.recipe.policy.generation.sampling if count > 1 else None
    # Every version gets the same seeds, so that a difference between two is not the luck of the draw.
    requests = [
        GroupRequest(row, row, [derive_seed(seed, "validation", row, i) for i in range(count)])
        for row in run.plan.validation_rows()
    ]
    size, parts = _VALIDATION_ROWS_PER_CALL * run.fleet.generators.size, []
    for start in range(0, len(requests), size):
        replies = _generate(run, version, "validation", requests[start : start + size], sampling)
        parts.append(add_rewards(run, replies, "validation"))
    return join_scored(parts)


def _generate(
    run: Run, version: Version, split: Split, requests: Sequence[GroupRequest], sampling: SamplingConfig | None
) -> KVBatchMeta:
    run.residency.enter("rollout")
    prefix, generators = run.attempts.key_prefix(split), run.fleet.generators
    shards = [requests[part.start : part.stop] for part in even_ranges(len(requests), generators.size)]
    parts = generators.map(lambda generator, shard: generator.generate(version, split, shard, sampling, prefix), shards)
    return KVBatchMeta.concat(parts)
