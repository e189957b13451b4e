"""Lists the files that a path, a glob or a folder stands for."""

import glob
import json
import re
from pathlib import Path

from stepwell.configs.paths import split_selection
from stepwell.environments.readers.cards import Config, read_card
from stepwell.environments.readers.files import SUFFIXES, suffix_of
from stepwell.environments.readers.splits import SPLIT_NAMES, choose_split, needs_config
from stepwell.errors import BadInput

_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES['train'] + SPLIT_NAMES['validation'])})(?![a-z])")
_ABOUT_THE_DATA = {"dataset_info.json", "dataset_infos.json"}


def list_files(source: str, use: str, key: str) -> list[Path]:
    path, config, split = split_selection(source)
    if path.is_dir():
        splits = splits_in(path, config, key)
        if files := splits[choose_split(splits, split, use, f"{path}:{config or ''}", key)]:
            return files
        what = f"the folder has no JSONL, JSON, CSV, TSV or Parquet files{' of that split' * any(splits)}"
        raise BadInput(f"{source}: {what}.")
    if path.exists() or not any(sign in str(path) for sign in "*?["):
        return [path]
    root = next(parent for parent in path.parents if parent.is_dir())  # its own name may hold brackets
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if files := [root / name for name in sorted(matches) if not (root / name).is_dir()]:
        return files
    raise BadInput(f"{path}: no file matches this pattern.")


def splits_in(folder: Path, config: str | None, key: str) -> dict[str, list[Path]]:
    """Each split's files. A folder that is not divided has them all in a split whose name is empty."""
    if (folder / "dataset_dict.json").is_file() and not config:
        return {name: _saved_files(folder / name) for name in _listed(folder / "dataset_dict.json", "splits")}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file() and not config:
        return {"": _saved_files(folder)}
    files = [file for file in sorted(folder.rglob("*")) if _is_data(file.relative_to(folder)) and not file.is_dir()]
    if configs := _configs_of_card(folder, set(files)):
        name = _choose_config(configs, config, folder, key)
        splits, is_undivided = configs[name].splits, len(read_card(folder)[name].splits) == 1
        if "" in splits:
            return _by_name(splits[""], folder)
        return splits | ({"": next(iter(splits.values()))} if is_undivided else {})
    if configs := _configs_of_layout(folder, files):
        name = _choose_config(configs, config, folder, key)
        return _by_name(configs[name].splits[""], folder) if name == "." else splits_in(folder / name, None, key)
    if config and (folder / config).is_dir():
        return splits_in(folder / config, None, key)
    if config not in (None, "default"):
        raise BadInput(f"{key}: {folder} has no configs. For a split, write {key}={folder}::{config}.")
    return _by_name(files, folder)


def _configs_of_card(folder: Path, files: set[Path]) -> dict[str, Config]:
    """The card's configs of which the folder holds any files."""
    found = {}
    for name, config in read_card(folder).items():
        splits = {split: [file for file in listed if file in files] for split, listed in config.splits.items()}
        if splits := {split: own for split, own in splits.items() if own}:
            found[name] = Config(splits, config.is_default)
    return found


def _configs_of_layout(folder: Path, files: list[Path]) -> dict[str, Config]:
    """Without a card, subfolders are configs if several hold the same split, as main/train.csv and hard/train.csv."""
    members: dict[str, list[Path]] = {}
    holders: dict[str, set[str]] = {}
    for file in files:
        parts = file.relative_to(folder).parts
        for depth, part in enumerate(parts):
            if "=" in part:  # a partition of one table, as Hive and Spark write it
                break
            if match := _SPLIT.search(part.lower()):
                members.setdefault(name := str(Path(*parts[:depth])), []).append(file)
                holders.setdefault(match[1], set()).add(name)
                break
    is_repeated = any(len(names) > 1 for names in holders.values())
    return {name: Config({"": own}) for name, own in members.items()} if is_repeated else {}


def _choose_config(configs: dict[str, Config], named: str | None, folder: Path, key: str) -> str:
    defaults = (name for name, config in configs.items() if config.is_default or len(configs) == 1)
    if (chosen := named or next(defaults, "")) in configs:
        return chosen
    raise BadInput(
        f"{key}: {folder} {needs_config(list(configs), named, str(folder), key)}, "
        f"or merge them with a pattern, such as {folder}/**/train*."
    )


def _by_name(files: list[Path], folder: Path) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        match = _SPLIT.search(str(file.relative_to(folder)).lower())
        splits.setdefault(match[1] if match else "", []).append(file)
    if "train" not in splits or len(splits.keys() - {""}) < 2:
        return splits | {"": files}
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
