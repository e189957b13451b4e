"""Where a run ends, as far as its recipe and its journal can tell so far."""

import math

from stepwell.configs.recipe import Recipe
from stepwell.records.identity import validation_method
from stepwell.records.journal import Journal
from stepwell.records.schema import Inputs


def last_step(recipe: Recipe, inputs: Inputs, journal: Journal, committed: int) -> int:
    """It comes nearer when a validation meets its threshold, or when dynamic sampling uses the epochs up early."""
    grpo = recipe.grpo
    if grpo.stop_at_validation_threshold is not None and (validation := journal.validations.get(committed)):
        reached = validation.metrics.get(f"validation/{grpo.stop_at_validation_metric}", -math.inf)
        # A fork may measure otherwise than its parent did.
        if reached >= grpo.stop_at_validation_threshold and validation.method == validation_method(recipe, inputs):
            return committed
    return last_by_epochs(recipe, inputs, committed, journal.cursor_after(committed))


def planned_last_step(recipe: Recipe, inputs: Inputs, journal: Journal) -> int:
    """As seen from where the run began, and so the same however it goes."""
    parent = journal.header().parent
    first = parent.step if parent else 0
    return last_by_epochs(recipe, inputs, first, journal.cursor_after(first))


def last_by_epochs(recipe: Recipe, inputs: Inputs, committed: int = 0, prompts_used: int = 0) -> int:
    grpo = recipe.grpo
    if grpo.max_num_epochs is None:
        return grpo.max_num_steps
    left = grpo.max_num_epochs * inputs.data["train"].rows - prompts_used
    return min(grpo.max_num_steps, committed + max(0, math.ceil(left / grpo.num_prompts_per_step)))
