"""Reads one file. Its content decides the format, and its name only where the content leaves it open."""

import gzip
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from stepwell.configs.encodings import read_lines
from stepwell.environments.readers import Records
from stepwell.environments.readers.arrow import read_arrow, read_parquet
from stepwell.environments.readers.json_rows import read_json
from stepwell.environments.readers.tables import read_table
from stepwell.errors import BadInput

_JSON = {".jsonl", ".ndjson", ".json"}
_TABLES = {".csv", ".tsv"}
SUFFIXES = _JSON | _TABLES | {".parquet", ".arrow", ".xlsx", ".xls", ".ods"}
"""What counts as data in a folder. Spreadsheets do, so that they are refused and not passed over."""

_UNREADABLE = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a spreadsheet or a zip archive. Save the sheet as CSV, or unpack it",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "is compressed, but not with gzip. Unpack it",
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}


def suffix_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def read_file(file: Path, names: frozenset[str]) -> Records:
    """`names` are the columns, in lower case, by which a table's header is known."""
    with file.open("rb") as stream:
        head = stream.read(32)
    for marks, cause in _UNREADABLE.items():
        if head.startswith(marks):
            raise BadInput(f"{file}: {cause}.")
    suffix = suffix_of(file)
    if head.startswith(b"PAR1") or suffix == ".parquet":
        return read_parquet(file)
    if suffix == ".arrow":
        return read_arrow(file)
    lines, start = _lines(file, zipped=head.startswith(b"\x1f\x8b")), []
    for line in lines:
        start.append(line)
        if line.strip():
            break
    opening = "".join(start[-1:]).lstrip()
    if suffix in _JSON or opening.startswith(('{"', "[{") if suffix in _TABLES else ("{", "[")):
        return read_json(chain(start, lines), str(file))
    return read_table(chain(start, lines), str(file), "\t" if suffix == ".tsv" else ",", names)


def _lines(file: Path, zipped: bool) -> Iterator[str]:
    number = 0
    try:
        with gzip.open(file) if zipped else file.open("rb") as stream:
            for line in read_lines(stream, str(file)):
                number += 1
                yield line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(
            f"{file}, line {number + 1}: the gzip file is cut short or damaged ({error}). Copy it again."
        ) from None
