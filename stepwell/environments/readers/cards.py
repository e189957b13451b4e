"""Reads which files belong to which config and split from the card (README.md) of a hub dataset's local copy.

`datasets` reads cards too, but refuses a copy that holds only some of the files.
"""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stepwell.configs.encodings import open_text
from stepwell.configs.yaml_values import LOADER, first_line
from stepwell.errors import BadInput

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)


@dataclass(frozen=True)
class Config:
    splits: dict[str, list[Path]]
    """The split with an empty name holds the files that the card assigns to none."""
    is_default: bool = False


def read_card(folder: Path) -> dict[str, Config]:
    if not (card := folder / "README.md").is_file():
        return {}
    try:
        with card.open("rb") as stream, open_text(stream) as text:
            match = _FRONT_MATTER.match(text.read().lstrip("\ufeff"))
        if not (match and re.search(r"^configs:", match[1], re.MULTILINE)):
            return {}
        listed = yaml.load(match[1], LOADER)["configs"] or []
        return {str(each["config_name"]): _config(folder, each) for each in listed if isinstance(each, dict)}
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
        raise BadInput(
            f"{card}: its `configs` can't be read ({first_line(error):.200}). "
            f"Mend them, or name the files with a pattern, such as {folder}/train*."
        ) from None


def _config(folder: Path, entry: dict[str, Any]) -> Config:
    root, splits = folder / entry.get("data_dir", ""), dict[str, list[Path]]()
    for item in _as_list(entry.get("data_files", "**")):
        split, patterns = (str(item["split"]), item["path"]) if isinstance(item, dict) else ("", item)
        for pattern in _as_list(patterns):
            names = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
            splits.setdefault(split, []).extend(root / name for name in names)
    return Config(splits, bool(entry.get("default")) or entry["config_name"] == "default")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
