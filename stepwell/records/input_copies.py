"""A run's own copies of its starting model and of its trainer's code, so that exporting needs nothing outside it."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from stepwell.records import files
from stepwell.records.journal import Journal

_WORTH_A_LINK = 2**20


def keep_starting_model(journal: Journal, source: Path, names: Sequence[Path]) -> None:
    """Large files are hard links where that is possible. Small ones are copied, because editors write in place."""
    if not journal.starting_model.is_dir():
        with files.new_folder(journal.starting_model) as folder:
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                is_large = (source / name).stat().st_size > _WORTH_A_LINK
                (files.link_or_copy if is_large else shutil.copyfile)((source / name).resolve(), folder / name)


def keep_code(journal: Journal, code: Mapping[str, bytes]) -> None:
    """Stores `code`, which maps each file's absolute path to its content."""
    if code and code != kept_code(journal):
        texts = {path: raw.decode(errors="surrogateescape") for path, raw in code.items()}
        files.replace(journal.code_file, json.dumps(texts).encode())


def kept_code(journal: Journal) -> dict[str, bytes]:
    """What `keep_code` stored. Empty if the copy is damaged, until the next driver writes it again."""
    with suppress(FileNotFoundError, ValueError):
        texts = json.loads(journal.code_file.read_bytes())
        return {path: text.encode(errors="surrogateescape") for path, text in texts.items()}
    return {}
