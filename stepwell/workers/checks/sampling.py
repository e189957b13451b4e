"""SFT and DPO sample only to validate with rewards. This checks those rows, and warns of idle settings."""

from collections.abc import Iterator
from pathlib import Path

from stepwell.configs.policy import GenerationConfig
from stepwell.configs.recipe import Recipe
from stepwell.environments.example_rows import example_of
from stepwell.errors import BadInput
from stepwell.records.schema import Inputs
from stepwell.workers.checks.rows import place_of, used_rows


def refuse_rows_without_a_prompt(recipe: Recipe, inputs: Inputs, data: Path) -> None:
    for row in used_rows(recipe, data, "validation"):
        if (example := example_of(row)).prompt is None or example.tools:
            why = "has tools, which nothing here can run" if example.tools else "is a `text` row, which has no prompt"
            raise BadInput(
                f"{place_of(row, inputs.data['validation'])}: {why}, so no reply to it can be sampled for the rewards. "
                "Remove the rewards to validate by the loss alone, or validate on other rows."
            )


def idle_settings(recipe: Recipe) -> Iterator[str]:
    """Warnings for a run that samples nothing. `stepwell eval` may yet use these settings."""
    if recipe.has_rewards:
        yield "env.rewards has no effect without validation rows. Name them with data.validation=FILE."
    generation, usual = recipe.policy.generation, GenerationConfig()
    # The stop settings are held against the token that ends a trained reply.
    names = [name for name in GenerationConfig.model_fields if not name.startswith("stop_")]
    changed = [f"policy.generation.{name}" for name in names if getattr(generation, name) != getattr(usual, name)]
    if recipe.algorithm.val_num_generations_per_prompt > 1:
        changed.append(f"{recipe.algorithm.section}.val_num_generations_per_prompt")
    if changed:
        yield (
            f"{', '.join(changed)} {'have' if changed[1:] else 'has'} no effect on this run, which samples nothing. "
            "Replies are sampled only to validate, with env.rewards and data.validation."
        )
