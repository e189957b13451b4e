"""`init`: writes a starter recipe, reward file and data."""

import json
import shlex
from argparse import Namespace
from pathlib import Path

from stepwell.configs.paths import user_path
from stepwell.environments import ages
from stepwell.errors import BadInput

_STARTER = Path(__file__).parent / "starter"


def init(args: Namespace) -> None:
    folder = user_path(args.folder)
    contents = {name: (_STARTER / name).read_text() for name in ("recipe.yaml", "rewards.py")}
    for name, rows in (("train", ages.rows("train")[:200]), ("validation", ages.rows("validation")[:40])):
        contents[f"{name}.jsonl"] = "".join(json.dumps(row) + "\n" for row in rows)
    if taken := [name for name in contents if (folder / name).exists()]:
        raise BadInput(f"{folder / taken[0]} already exists. Name another folder: stepwell init FOLDER")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            (folder / name).write_text(text)
    except OSError as error:
        raise BadInput(f"can't write to {folder}: {error.strerror}. Name another folder.") from None
    print(f"Wrote {', '.join(contents)} to {folder.resolve()}.")
    print(f"To train: stepwell train {shlex.quote(str(folder / 'recipe.yaml'))}")
