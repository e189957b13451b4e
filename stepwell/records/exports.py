"""Whether a finished run's exported model is still whole."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from stepwell.records.journal import Journal


def exported_sizes(journal: Journal) -> dict[str, int]:
    found = (file for folder in (journal.model, journal.adapter) for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(journal.folder).as_posix(): file.stat().st_size for file in sorted(found)}


def damaged_export(journal: Journal) -> Path | None:
    """A file that is missing or cut short. One that the user has edited, and that still loads, is neither."""
    sizes, end = exported_sizes(journal), journal.ending()
    written = end.exported if end else {}
    for name in written or ["model/config.json", *sizes]:  # the first release recorded no sizes
        file = journal.folder / name
        if name not in sizes:
            return file
        if file.suffix in (".json", ".safetensors"):
            if sizes[name] != written.get(name) and not _loads(file):
                return file
        elif sizes[name] < written.get(name, 0):
            return file
    return None


def _loads(file: Path) -> bool:
    try:
        json.loads(file.read_bytes()) if file.suffix == ".json" else safe_open(file, "np")
    except (ValueError, SafetensorError):
        return False
    return True
