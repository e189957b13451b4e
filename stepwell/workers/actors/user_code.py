"""Finds the source files that a recipe names, and takes them to nodes that don't share the user's folder."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput

MAX_BYTES = 32 * 2**20


def locate_extension(spec: str) -> tuple[str, str, str | None]:
    """The file or module, the class's name, and the user's folder that holds the module. Imports nothing."""
    place, _, name = spec.rpartition(":")
    source, root = place, None
    if not place.endswith(".py"):
        (source, _, name), root = name.rpartition("."), place or None
    if not source or not name.isidentifier() or name == "py":
        raise BadInput(f"policy.worker_extension_cls: write file.py:Class or package.module.Class, not {spec!r}.")
    if source.endswith(".py") and not Path(source).is_file():
        raise BadInput(
            f"policy.worker_extension_cls: there is no file {source}. Paths start at the recipe that names them."
        )
    return source, name, root


def gather_code(recipe: Recipe) -> dict[str, bytes]:
    code = _files_around(named_code(recipe))
    if sum(map(len, code.values())) > MAX_BYTES:
        raise BadInput(
            f"the Python files around {min(code, key=len)} are too many to send to the cluster "
            f"(over {MAX_BYTES >> 20} MiB). Move the ones that the recipe names into a folder of their own."
        )
    return code


def extension_code(recipe: Recipe) -> dict[str, bytes]:
    """What it takes to build the trainer."""
    return _files_around([recipe.policy.worker_extension_cls or ""])


def _files_around(specs: list[str]) -> dict[str, bytes]:
    """The Python files beside each named one, and the packages there."""
    files: set[Path] = set()
    for spec in specs:
        place, _, name = spec.rpartition(":")
        if place.startswith("/"):
            folder = Path(place).parent if place.endswith(".py") else Path(place)
            packages = {file.parent for file in folder.glob("*/__init__.py")} | {folder / name.partition(".")[0]}
            files.update(folder.glob("*.py"), *(package.rglob("*.py") for package in packages))
    return {str(file): file.read_bytes() for file in files if file.is_file()}


def with_local_code(recipe: Recipe, code: Mapping[str, bytes]) -> Recipe:
    """The recipe itself if this node has its files. Otherwise one that names a copy of them."""
    if all(Path(file).is_file() for file in code):
        return recipe
    root = tempfile.mkdtemp(prefix="stepwell-code-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for file, text in code.items():
        Path(root + file).parent.mkdir(parents=True, exist_ok=True)
        Path(root + file).write_bytes(text)
    moved = {spec: root + spec for spec in named_code(recipe) if spec.startswith("/")}

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: move(item) for key, item in value.items()}
        return list(map(move, value)) if isinstance(value, list) else moved.get(value, value)

    return Recipe.model_validate(move(recipe.model_dump(mode="json")))


def named_code(recipe: Recipe) -> list[str]:
    rewards = [reward.function for env in recipe.envs.values() for reward in env.rewards]
    return [*rewards, *recipe.env.tools, *filter(None, [recipe.env.environment, recipe.policy.worker_extension_cls])]
