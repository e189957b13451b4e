"""`init`: writes a starter recipe and its data, and for GRPO a reward file."""

import json
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from stepwell.configs.paths import user_path
from stepwell.environments import ages
from stepwell.environments.sources import Split
from stepwell.errors import BadInput

_STARTER = Path(__file__).parent / "starter"
_ROWS: dict[Split, int] = {"train": 200, "validation": 40}


def init(args: Namespace) -> None:
    folder = user_path(args.folder)
    sources = {"recipe.yaml": f"{args.algorithm}.yaml"} | (
        {"rewards.py": "rewards.py"} if args.algorithm == "grpo" else {}
    )
    contents = {name: (_STARTER / source).read_text() for name, source in sources.items()}
    for split, count in _ROWS.items():
        contents[f"{split}.jsonl"] = "".join(json.dumps(row) + "\n" for row in _rows(args.algorithm, split)[:count])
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


def _rows(algorithm: str, split: Split) -> list[dict[str, Any]]:
    if algorithm == "sft":
        roles = {"user": "prompt", "assistant": "answer"}
        return [
            {"messages": [{"role": r, "content": row[key]} for r, key in roles.items()]} for row in ages.rows(split)
        ]
    if algorithm == "dpo":
        return [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in ages.pairs(split)]
    return [{"prompt": row["prompt"]} if algorithm == "distillation" else row for row in ages.rows(split)]
