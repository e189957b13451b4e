"""GRPO: sample a group of replies to each prompt, score them, and weigh each against its group."""

import math

from stepwell.algorithms.summaries import summarise_rollouts, summarise_signal, summarise_validation
from stepwell.configs.recipe import Recipe
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.records.schema import Commit
from stepwell.tasks.algorithm import Algorithm, Collected
from stepwell.tasks.grpo.advantages import advantages, groups_with_unequal_rewards
from stepwell.tasks.grpo.health import refuse_a_run_without_signal, step_warnings
from stepwell.tasks.reference import reference_logprobs
from stepwell.tasks.rollout import rollout, score_validation_rows
from stepwell.tasks.run import Run
from stepwell.tasks.score import join_scored, score
from stepwell.workers.cluster.roles import RoleName

_STEPS_BETWEEN_WARNINGS = 50


class Grpo(Algorithm):
    is_on_policy = True

    def __init__(self) -> None:
        self._next_warning: dict[str, int] = {}
        """The step from which each kind of warning may be given again."""

    def roles(self, recipe: Recipe) -> set[RoleName]:
        return {"generator", "reference"} if recipe.loss_fn.reference_policy_kl_penalty else {"generator"}

    def collect(self, run: Run, step: int, version: Version) -> Collected:
        drawn = self._sample_and_score(run, step, version)
        batch = advantages(run, drawn)
        if run.recipe.loss_fn.reference_policy_kl_penalty:
            batch = reference_logprobs(run, batch)
        metrics = summarise_rollouts(drawn.tags, drawn.reply_lengths) | summarise_signal(batch.tags)
        return Collected(batch, metrics, rows_used=len(set(drawn.tags["group"])))

    def validate(self, run: Run, version: Version) -> tuple[KVBatchMeta, dict[str, float]]:
        batch = score_validation_rows(run, version)
        return batch, summarise_validation(batch.tags, batch.reply_lengths)

    def check_step(self, run: Run, commit: Commit) -> None:
        for kind, text in step_warnings(run.journal, run.recipe, commit):
            self._warn(run, kind, text)

    def check_run(self, run: Run) -> None:
        refuse_a_run_without_signal(run.journal, run.recipe)

    def _sample_and_score(self, run: Run, step: int, version: Version) -> KVBatchMeta:
        """One draw of prompts. Dynamic sampling draws again until enough groups have unequal rewards."""
        grpo, draws = run.recipe.grpo, []
        size = math.ceil(grpo.num_prompts_per_step * grpo.batch_multiplier)
        for first in range(0, size * grpo.dynamic_sampling_max_gen_batches, size):
            replies = rollout(run, step, version, range(first, first + size), grpo.num_generations_per_prompt)
            draws.append(score(run, replies))
            if not grpo.use_dynamic_sampling:
                return draws[0]
            drawn = join_scored(draws)
            if (count := len(groups_with_unequal_rewards(run.recipe, drawn))) >= grpo.num_prompts_per_step:
                return drawn
        found = f"only {count} groups with unequal rewards within grpo.dynamic_sampling_max_gen_batches"
        self._warn(run, "dynamic sampling", f"dynamic sampling found {found}, and trains on those.")
        return drawn

    def _warn(self, run: Run, kind: str, text: str) -> None:
        if (step := run.attempts.step) >= self._next_warning.get(kind, 0):
            self._next_warning[kind] = step + _STEPS_BETWEEN_WARNINGS
            run.callbacks.warn(f"step {step}: {text}")
