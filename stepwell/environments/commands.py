"""Finds the program of a command that a recipe names."""

import os
import shutil
import sys
from collections.abc import Sequence

from stepwell.configs.secrets import is_masked
from stepwell.errors import BadInput


def resolve_command(
    words: Sequence[str], key: str = "env.agent_command", cwd: str | None = None, path: str | None = None
) -> list[str]:
    """The command with its program's full path. `key` is for errors, and `path` replaces our own PATH."""
    program, *arguments = words
    if is_masked({"agent_command": list(words)}):
        raise BadInput(f"{key}: the secrets among its arguments are not stored. Pass the command again as an override.")
    if cwd and not os.path.isdir(cwd):  # noqa: PTH112
        cwd_key = f"{key.removesuffix('command')}cwd"
        raise BadInput(f"{cwd_key}: there is no folder {cwd}. Paths start at the recipe that names them.")
    if any("\0" in word for word in words):
        raise BadInput(f"{key}: a program can't be given a NUL character. Remove it.")
    if found := shutil.which(program, path=path) or (sys.executable if program in ("python", "python3") else None):
        return [os.path.abspath(found), *arguments]  # noqa: PTH100
    if os.path.isfile(program):  # noqa: PTH113
        raise BadInput(f"{key}: {program} is not executable. Run `chmod +x` on it, or put its interpreter first.")
    if "/" in program:
        raise BadInput(f"{key}: there is no program {program}. Paths start at the recipe that names them.")
    remedy = "Give each argument as an item of its own" if " " in program else "Install it, or give its path"
    raise BadInput(f"{key}: there is no program {program!r:.200} on PATH. {remedy}.")
