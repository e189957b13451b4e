"""The kinds of worker, and how many of each a recipe needs."""

from collections.abc import Callable
from typing import NamedTuple

from stepwell.configs.recipe import Recipe


class Role(NamedTuple):
    builder: str
    size: Callable[[Recipe], int]
    """For the store, on each node."""
    fails_as_one: bool = False
    """Its workers depend on each other, so losing one replaces them all."""


def _reference_ranks(recipe: Recipe) -> int:
    is_needed = recipe.loss_fn.reference_policy_kl_penalty and not recipe.policy.lora.enabled
    return recipe.policy.parallel.ranks if is_needed else 0


ROLES = {
    "store": Role("stepwell.workers.actors.store:StoreWorker", lambda recipe: 1, True),
    "trainer": Role(
        "stepwell.workers.actors.extension:build_trainer", lambda recipe: recipe.policy.parallel.ranks, True
    ),
    "reference": Role("stepwell.workers.actors.trainer:ReferenceWorker", _reference_ranks, True),
    "generator": Role(
        "stepwell.workers.actors.generator:GeneratorWorker", lambda recipe: recipe.policy.generation.replicas
    ),
    "scorer": Role("stepwell.workers.actors.scorer:ScorerWorker", lambda recipe: recipe.env.num_workers),
}
"""In the order in which they finish starting."""


def log_name(role: str, rank: int) -> str:
    return f"{role}-{rank}.log" if rank else f"{role}.log"
