"""Finds the files that a stored recipe names, after the project's folder was renamed or moved."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput
from stepwell.records.journal import Journal


def refuse_moved_files(recipe: Recipe, stored: Recipe, journal: Journal, command: str) -> None:
    """Raises one error that names every missing file, with overrides for where each seems to be now."""
    lines, overrides = [], []
    as_stored = set(_named_files(stored))
    for key, value in _named_files(recipe):
        place, colon, name = (value, "", "") if key == "policy.model_name" else value.rpartition(":")
        if (key, value) in as_stored and place.startswith("/") and not Path(place).exists():
            found = new_place(Path(place), journal)
            if not found and key == "policy.model_name" and journal.starting_model.is_dir():
                found = journal.starting_model
            lines.append(f"  {key}: there is no {place}")
            overrides.append(shlex.quote(f"{key}={found or Path('NEW_FOLDER', Path(place).name)}{colon}{name}"))
    if lines:
        heading = f"{journal.folder} needs files that have moved:"
        raise BadInput("\n".join([heading, *lines, "Say where they are now:", f"  {command} {' '.join(overrides)}"]))


def new_place(old: Path, journal: Journal) -> Path | None:
    """The longest end of the old path that exists near the run folder, which has most likely moved along."""
    nearby = (*journal.folder.parents[:4], Path.cwd())
    candidates = (folder.joinpath(*old.parts[cut:]) for cut in range(1, len(old.parts)) for folder in nearby)
    return next((path for path in candidates if path.exists()), None)


def _named_files(recipe: Recipe) -> Iterator[tuple[str, str]]:
    policy, env = recipe.policy, recipe.env
    yield "policy.model_name", policy.model_name
    yield "policy.worker_extension_cls", policy.worker_extension_cls or ""
    yield "env.environment", env.environment or ""
    yield from ((f"env.tools.{i}", tool) for i, tool in enumerate(env.tools))
    sections = {"env": env.rewards} | {f"data.mixture.{i}": each.rewards for i, each in enumerate(recipe.data.mixture)}
    for section, rewards in sections.items():
        yield from ((f"{section}.rewards.{i}.function", reward.function) for i, reward in enumerate(rewards))
