"""Lists the files that a path, a glob or a folder stands for."""

import glob
import json
import re
from pathlib import Path

from stepwell.environments.readers.files import SUFFIXES, suffix_of
from stepwell.errors import BadInput

SPLIT_NAMES = {"train": ("train",), "validation": ("validation", "valid", "val", "dev", "test")}
"""What a split may be called, the best first."""

_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES['train'] + SPLIT_NAMES['validation'])})(?![a-z])")
_ABOUT_THE_DATA = {"dataset_info.json", "dataset_infos.json"}


def list_files(path: Path, split: str) -> list[Path]:
    if path.is_dir():
        splits = splits_in(path)
        names = [name for name in ("", *SPLIT_NAMES[split]) if name in splits]
        if not names:
            raise BadInput(f"{path}: has no {split} split, only {', '.join(splits)}. Name the one that you mean.")
        if not splits[names[0]]:
            raise BadInput(f"{path}: the folder has no JSONL, JSON, CSV, TSV or Parquet files.")
        return splits[names[0]]
    if path.exists() or not any(sign in str(path) for sign in "*?["):
        return [path]
    root = next(parent for parent in path.parents if parent.is_dir())  # its own name may hold brackets
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if files := [root / name for name in sorted(matches) if not (root / name).is_dir()]:
        return files
    raise BadInput(f"{path}: no file matches this pattern.")


def splits_in(folder: Path) -> dict[str, list[Path]]:
    """A folder that is not divided has one split, whose name is empty."""
    if (folder / "dataset_dict.json").is_file():
        return {name: _saved_files(folder / name) for name in _listed(folder / "dataset_dict.json", "splits")}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"": _saved_files(folder)}
    files = [file for file in sorted(folder.rglob("*")) if _is_data(file.relative_to(folder)) and not file.is_dir()]
    splits: dict[str, list[Path]] = {}
    for file in files:
        match = _SPLIT.search(str(file.relative_to(folder)).lower())
        splits.setdefault(match[1] if match else "", []).append(file)
    if "train" not in splits or len(splits.keys() - {""}) < 2:
        return {"": files}
    if "" in splits:
        raise BadInput(
            f"{folder}: its files are named after splits, but {splits[''][0].name} belongs to none. "
            f"Name the files with a pattern, such as {folder}/train*."
        )
    return splits


def _is_data(name: Path) -> bool:
    hidden = any(part.startswith((".", "~$", "__")) for part in name.parts)
    return not hidden and suffix_of(name) in SUFFIXES and name.name not in _ABOUT_THE_DATA


def _saved_files(folder: Path) -> list[Path]:
    return [folder / name for name in _listed(folder / "state.json", "_data_files")]


def _listed(file: Path, key: str) -> list[str]:
    try:
        return [item if isinstance(item, str) else item["filename"] for item in json.loads(file.read_bytes())[key]]
    except (OSError, ValueError, LookupError, TypeError):
        raise BadInput(f"{file}: is missing or is not as `save_to_disk` writes it. Save the dataset again.") from None
