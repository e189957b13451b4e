"""Samples a step's replies."""

import math
from collections.abc import Sequence

from stepwell.algorithms.seeds import derive_seed, mixed_rows, prompt_rows
from stepwell.algorithms.sharding import even_ranges
from stepwell.configs.policy import SamplingConfig
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.environments.sources import Split
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.tasks.sync import hand_over
from stepwell.workers.actors.messages import GroupRequest


@phase("rollout", workers=("generator",))
def rollout(run: Run, step: int, version: Version, first_group: int) -> KVBatchMeta:
    """`first_group` is the number of prompts that the step has drawn already."""
    grpo, train = run.recipe.grpo, run.inputs.data["train"]
    cursor, count = (
        run.journal.cursor_after(step - 1) + first_group,
        math.ceil(grpo.num_prompts_per_step * grpo.batch_multiplier),
    )
    if mixture := run.recipe.data.mixture:
        rows = mixed_rows(grpo.seed, [p.rows for p in train.parts], [each.weight for each in mixture], cursor, count)
    else:
        rows = prompt_rows(grpo.seed, train.rows, cursor, count)
    samples = range(grpo.num_generations_per_prompt)
    draws = [
        GroupRequest(group, row, [derive_seed(grpo.seed, "rollout", step, group, sample) for sample in samples])
        for group, row in enumerate(rows, first_group)
    ]
    hand_over(run, version)
    return generate(run, version, "train", draws, run.recipe.policy.generation.sampling)


def generate(
    run: Run, version: Version, split: Split, draws: Sequence[GroupRequest], sampling: SamplingConfig | None
) -> KVBatchMeta:
    prefix, shares = run.fresh_name(split), even_ranges(len(draws), run.fleet.sizes["generator"])
    arguments = [(version, split, draws[share.start : share.stop], sampling, prefix) for share in shares]
    return KVBatchMeta.concat(run.fleet.call_each("generator", "generate", arguments))
