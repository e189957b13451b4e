"""Decodes a text file however it was saved. Recipes and data files share these rules."""

import codecs
import io
import re
from collections.abc import Iterator

from stepwell.errors import BadInput

MAX_ROW = 16 * 2**20
"""Characters in a line, and bytes in a row of data."""

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western text has no such runs. Cyrillic, Greek and East Asian code pages are full of them.
_OTHER_CODE_PAGE = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}")


def too_large(where: str) -> BadInput:
    return BadInput(f"{where}: is larger than the limit of {MAX_ROW >> 20} MiB for one row or line.")


def open_text(stream: io.BufferedIOBase) -> io.TextIOWrapper:
    """Line ends become \\n. Bytes that are not UTF-8 are kept for `Decoder` to judge."""
    head = stream.read(4096)
    stream.seek(0)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if encoding == "utf-8" and abs(even - odd) > len(head) / 50:  # ASCII in UTF-16 has a zero in every pair
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    return io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "strict")  # type: ignore[arg-type]


class Decoder:
    """One file's text. It is UTF-8 or Windows-1252 throughout: a mix of the two is a damaged file."""

    def __init__(self, text: io.TextIOWrapper, name: str) -> None:
        self._text, self._name = text, name
        self._first_line_in: dict[str, int] = {}

    def lines(self) -> Iterator[str]:
        """A line longer than MAX_ROW comes in pieces, so that no file can fill the memory."""
        number = 1
        try:
            while line := self._text.readline(MAX_ROW + 1):
                if "\0" in line:
                    raise BadInput(f"{self._name}, line {number}: holds a zero byte, so it is damaged or is not text.")
                yield line if line.isascii() else self._decode(line, number)
                number += line[-1] == "\n"
        except UnicodeError:
            raise BadInput(
                f"{self._name}, line {number} or later: is not valid {self._text.encoding.upper()}. Save it as UTF-8."
            ) from None

    def _decode(self, line: str, number: int) -> str:
        where, encoding = f"{self._name}, line {number}", "UTF-8"
        try:
            line.encode()
        except UnicodeError:
            raw, encoding = line.encode(errors="surrogateescape"), "Windows-1252"
            line = raw.decode("cp1252", errors="replace")
            if "\ufffd" in line or _OTHER_CODE_PAGE.search(raw):
                raise BadInput(f"{where}: is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from None
        self._first_line_in.setdefault(encoding, number)
        if len(self._first_line_in) > 1:
            other, first = next(iter(self._first_line_in.items()))
            raise BadInput(f"{where}: is {encoding}, but line {first} is {other}. Save the whole file as UTF-8.")
        return line.lstrip("\ufeff")  # files that were joined have marks in the middle
