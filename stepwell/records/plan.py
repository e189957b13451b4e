"""What a run's recipe and journal lay down: where it ends, and each step's rows and settings."""

import math

from stepwell.algorithms.schedules import learning_rate
from stepwell.algorithms.seeds import mixed_rows, prompt_rows
from stepwell.configs.algorithm import UpdateSettings
from stepwell.configs.recipe import Recipe
from stepwell.records.identity import validation_method
from stepwell.records.journal import Journal
from stepwell.records.schema import Inputs


class Plan:
    def __init__(self, recipe: Recipe, inputs: Inputs, journal: Journal, last_step: int) -> None:
        self.recipe, self.inputs, self.journal = recipe, inputs, journal
        self.last_step = last_step
        """Where the run ends, as far as the journal can tell so far."""

    def update_last_step(self, committed: int) -> None:
        self.last_step = last_step(self.recipe, self.inputs, self.journal, committed)

    def update_settings(self, step: int) -> UpdateSettings:
        """The learning rate's horizon is seen from where the run began, and so is the same however the run goes."""
        parent, policy = self.journal.header().parent, self.recipe.policy
        first = parent.step if parent else 0
        horizon = last_by_epochs(self.recipe, self.inputs, first, self.journal.cursor_after(first))
        return self.recipe.update_settings(learning_rate(policy.optimizer.lr, policy.scheduler, step, horizon))

    def train_rows(self, step: int, positions: range) -> list[int]:
        """The training rows at `positions`, counted from where the step before left the shuffled data."""
        seed, train = self.recipe.algorithm.seed, self.inputs.data["train"]
        cursor = self.journal.cursor_after(step - 1) + positions.start
        if weights := [each.weight for each in self.recipe.data.mixture]:
            return mixed_rows(seed, [part.rows for part in train.parts], weights, cursor, len(positions))
        return prompt_rows(seed, train.rows, cursor, len(positions))

    def validation_rows(self) -> list[int]:
        """The first `max_val_samples` rows of each dataset."""
        info, rows, first = self.inputs.data["validation"], list[int](), 0
        for count in [part.rows for part in info.parts] or [info.rows]:
            rows += range(first, first + count)[: self.recipe.algorithm.max_val_samples]
            first += count
        return rows


def last_step(recipe: Recipe, inputs: Inputs, journal: Journal, committed: int) -> int:
    """The end comes nearer when a validation meets its threshold, or when dropped rows use the epochs up early."""
    config = recipe.algorithm
    if config.stop_at_validation_threshold is not None and (validation := journal.validations.get(committed)):
        reached = validation.metrics.get(f"validation/{config.stop_at_validation_metric}", -math.inf)
        # A fork may measure otherwise than its parent did.
        if reached >= config.stop_at_validation_threshold and validation.method == validation_method(recipe, inputs):
            return committed
    return last_by_epochs(recipe, inputs, committed, journal.cursor_after(committed))


def last_by_epochs(recipe: Recipe, inputs: Inputs, committed: int = 0, prompts_used: int = 0) -> int:
    config = recipe.algorithm
    if config.max_num_epochs is None:
        return config.max_num_steps
    left = config.max_num_epochs * inputs.data["train"].rows - prompts_used
    return min(config.max_num_steps, committed + max(0, math.ceil(left / config.rows_per_step)))
