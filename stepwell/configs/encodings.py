"""Decodes recipes and data files. chardet picks the encoding, and a line that contradicts its pick is refused."""

import codecs
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress

import chardet

from stepwell.errors import BadInput

MAX_ROW = 16 * 2**20
"""The most characters in a line, and the most bytes in a row of data."""

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Western text has no such runs. Cyrillic, Greek and East Asian code pages are full of them.
_OTHER_CODE_PAGE = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}")

# Unlike an exception, this lets the reader tell the line. Unlike U+FFFD, it never stands in valid text.
codecs.register_error("stepwell.nul", lambda error: ("\0", error.end))


def too_large(where: str) -> BadInput:
    return BadInput(f"{where}: is larger than the limit of {MAX_ROW >> 20} MiB for one row or line.")


def open_text(stream: io.BufferedIOBase) -> io.TextIOWrapper:
    """Line ends become \\n, and bytes that can't be decoded become \\0."""
    sample = _sample(stream)
    stream.seek(0)
    # chardet takes short or repetitive UTF-16 without a byte-order mark for binary data, and then names nothing.
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    return io.TextIOWrapper(stream, found or json.detect_encoding(sample), "stepwell.nul")  # type: ignore[arg-type]


def read_lines(stream: io.BufferedIOBase, name: str) -> Iterator[str]:
    """A line longer than MAX_ROW comes in pieces, so that no file can fill the memory."""
    text, number = open_text(stream), 1
    while line := text.readline(MAX_ROW + 1):
        if "\0" in line or (text.encoding == "cp1252" and not line.isascii() and _is_misread(line.encode("cp1252"))):
            raise BadInput(
                f"{name}, line {number}: is not valid {text.encoding.upper()}, so the file is damaged, mixes "
                "encodings, or is not UTF-8, UTF-16 or Windows-1252 text. Save the whole file as UTF-8."
            )
        yield line.lstrip("\ufeff")  # files that were concatenated have byte-order marks in the middle
        number += line[-1] == "\n"


def _sample(stream: io.BufferedIOBase) -> bytes:
    """Starts at the first block that is not plain ASCII, since a file's only accented letter may be far down."""
    with suppress(EOFError, OSError, zlib.error):  # a damaged gzip file is reported when it is read, with the line
        while block := stream.read(2**16):
            if not block.isascii() or b"\0" in block:
                return block + stream.read(chardet.DEFAULT_MAX_BYTES)
    return b""


def _is_misread(line: bytes) -> bool:
    """Windows-1252 decodes almost any bytes, so chardet also picks it for other code pages and for mixed files."""
    return bool(_OTHER_CODE_PAGE.search(line)) or line.decode(errors="ignore").encode() == line
