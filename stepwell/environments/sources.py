"""Tells what a source names: files, a hub dataset or a task."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from stepwell.environments import ages
from stepwell.environments.readers import Records, gym
from stepwell.environments.readers.arrow import read_batches
from stepwell.environments.readers.files import read_file
from stepwell.environments.readers.folders import SPLIT_NAMES, list_files, splits_in
from stepwell.errors import BadInput

Split = Literal["train", "validation"]

TASKS = {"ages": ages.rows}
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^:]*))?(?::([^:]+))?")


def read_source(source: str, split: Split, key: str, names: frozenset[str]) -> Iterator[tuple[str, Records]]:
    """Each file's name and records. `split` applies where the source has splits and names none.

    `key` is the setting that names the source, and `names` are the columns by which a table's header is known.
    """
    if source in TASKS:
        yield source, enumerate(TASKS[source](split), 1)
    elif source.startswith(gym.PREFIX):
        yield source, gym.read_gym(source, split, key)
    elif Path(source).is_absolute():
        for file in list_files(Path(source), split):
            yield str(file), _read_local(file, key, names)
    elif match := _HUB_ID.fullmatch(source):
        yield source, _read_hub(match[1], match[2] or None, match[3], split, key)
    else:
        raise BadInput(
            f"{key}: {source!r} is not a file, a hub dataset (owner/name) or a built-in task "
            f"({', '.join(TASKS)}, {gym.PREFIX}TASK)."
        )


def held_out_source(train_source: str, key: str) -> str | None:
    """What `validation: auto` stands for. A file has no held-out part."""
    if train_source.startswith(gym.PREFIX):
        return ":".join(train_source.split(":")[:2])
    if match := _HUB_ID.fullmatch(train_source):
        has_one = _load_hub(match[1], match[2] or None, key).keys() & SPLIT_NAMES["validation"]
        return f"{match[1]}:{match[2] or ''}".rstrip(":") if has_one else None
    if (path := Path(train_source)).is_absolute() and path.is_dir():
        return train_source if splits_in(path).keys() & SPLIT_NAMES["validation"] else None
    return train_source if train_source in TASKS else None


def _read_local(file: Path, key: str, names: frozenset[str]) -> Records:
    try:
        yield from read_file(file, names)
    except OSError as error:
        raise BadInput(f"{key}: can't read {file}: {error.strerror or error}.") from None


def _load_hub(name: str, subset: str | None, key: str) -> Any:
    import datasets  # slow to import

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(name, subset)
    except Exception as error:  # the hub client raises many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"{key}: can't load {name} from the Hugging Face hub: {cause}\n"
            f"Check the name and the network, or use a local copy: {key}=FILE.jsonl"
        ) from None


def _read_hub(name: str, subset: str | None, named_split: str | None, split: Split, key: str) -> Records:
    splits = _load_hub(name, subset, key)
    wanted = (named_split,) if named_split else SPLIT_NAMES[split]
    chosen = next((candidate for candidate in wanted if candidate in splits), None)
    if chosen is None:
        raise BadInput(
            f"{key}: {name} has no {wanted[0]} split, only {', '.join(splits)}. "
            f"Name one as {key}={name}:{subset or ''}:SPLIT."
        )
    return read_batches(splits[chosen].data.to_batches(), name)
