"""Finds out, before a run, whether a file's numeric answers can be read in only one way."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import PrivateAttr

from stepwell.configs.encodings import open_text
from stepwell.environments.built_in.answers import accepted
from stepwell.environments.built_in.base import BuiltIn
from stepwell.environments.built_in.numbers import DecimalMark, read_number
from stepwell.environments.rows import Row
from stepwell.errors import BadInput

_TABLES = (".csv", ".tsv", ".txt")


@dataclass
class _DecimalMarksSeen:
    ambiguous: Row | None = None
    with_comma: Row | None = None
    has_points: bool = False


class ReadsNumbers(BuiltIn):
    """A reward that compares the reply with the row's answer, which may be a number."""

    decimal_mark: DecimalMark = None

    _files: dict[str, _DecimalMarksSeen] = PrivateAttr(default_factory=lambda: defaultdict(_DecimalMarksSeen))

    def check_row(self, row: Row, source: str, system_prompt: str | None = None) -> None:
        if self.decimal_mark or row.answer is None:
            return
        seen = self._files[source]
        for answer in accepted(row.answer):
            number = None if "\\" in answer else read_number(answer)
            if "\\" in answer or (number and number.marks == "."):  # LaTeX is written by hand, with points
                seen.has_points = True
            elif number and number.marks == ",":
                seen.with_comma = seen.with_comma or row
            elif number and number.is_ambiguous:
                seen.ambiguous = seen.ambiguous or row

    def check_rows_together(self) -> None:
        for source, seen in self._files.items():
            if (row := seen.ambiguous) is None or seen.has_points:
                continue
            if other := seen.with_comma:
                cause = f"line {other.line} has {other.answer!r:.40}, with a decimal comma"
            elif _is_split_by_semicolons(Path(source), set(row.columns)):
                cause = "the table has semicolons, as where the decimal mark is a comma"
            else:
                continue
            raise BadInput(
                f"{source}, line {row.line}: the answer {row.answer!r:.40} is ambiguous: its mark may set off decimals "
                f'or thousands, and {cause}. Give the reward `args: {{decimal_mark: ","}}`, or "." for a point.'
            )


def _is_split_by_semicolons(file: Path, columns: set[str]) -> bool:
    """Rows don't say how their table was split, so this looks for the line that names their columns."""
    if len(columns) < 2 or file.suffix.lower() not in _TABLES or not file.is_file():
        return False
    with file.open("rb") as stream, open_text(stream) as text:
        lines = [text.readline(100_000) for _ in range(50)]
    return any(len(columns & {cell.strip() for cell in next(csv.reader([line], delimiter=";"))}) > 1 for line in lines)
