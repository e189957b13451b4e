"""Text in a documented encoding reads as Python's own codec reads it. Other bytes are refused, never guessed at."""

import codecs
import gzip
import io
import tracemalloc

import pytest

from stepwell.configs.encodings import read_lines
from stepwell.environments.readers.files import read_file
from stepwell.errors import BadInput

WESTERN = ["é", "±1", "ÀÉ", "één", "»%s«", "it\u2019s 20 °C", "Größe", "¿Qué?", "# coding: cp1252 é", "plain"]
OTHERS = ["Сколько?", "Πόσο κάνει;", "二加二等于几", "答えを求めよ", "정답", "ما الجواب", "उत्तर क्या है", "∑∫√∞≤", "😀"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ASCII_ROWS = "What is 2 + 2?,4\n" * 20_000


def read(content):
    return "".join(read_lines(io.BytesIO(content), "rows.csv"))


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("rows", [1, 300])
def test_short_and_long_files_in_many_languages_read_the_same(encoding, rows):
    for word in WESTERN + OTHERS * (encoding in UNICODE):
        text = "question,answer\n" + f"{word},12\n" * rows
        assert read(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("position", [2**16 - 1, 2**16, len(ASCII_ROWS)])
def test_one_accented_letter_far_down_is_read(encoding, position):
    text = f"{ASCII_ROWS[:position]}é{ASCII_ROWS[position:]}"
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["", "a", "\x1b[1mbold\x1b[0m", "a\x01\x02é", "\ufffd", "Ã©", "ID3,é", "€" * 200_000])
def test_valid_utf_8_is_read_whatever_it_holds(text):
    assert read(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["a: 1", "question\n" + "答えは何ですか\n" * 3], ids=["tiny", "all bytes are ASCII"])
def test_short_or_repetitive_utf_16_is_read_with_or_without_a_mark(encoding, text):
    assert read(text.encode(encoding)) == text
    assert read(f"\ufeff{text}".encode(encoding)) == text


def test_a_big_endian_mark_is_followed():
    assert read(codecs.BOM_UTF16_BE + "é".encode("utf-16-be")) == "é"


REFUSED = {
    "Windows-1251": ("question\nдлинный".encode("cp1251"), 2),
    "Windows-1253": (b"question\n" + "ερώτηση".encode("cp1253"), 2),
    "GBK": ("question\n二加二等于几".encode("gbk"), 2),
    "Shift JIS": ("question\nこたえはなんですか".encode("shift_jis"), 2),
    "Windows-1252 far below UTF-8": (f"é\n{ASCII_ROWS}".encode() + "é,1".encode("cp1252"), 20_002),
    "UTF-8 far below Windows-1252": (f"é\n{ASCII_ROWS}".encode("cp1252") + "é,1".encode(), 20_002),
    "UTF-16 that is cut short": ("question\nQ\n".encode("utf-16")[:-1], 2),
    "a tail of zeros": (b"question\nQ\n" + bytes(500), 3),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_bytes_are_refused_with_the_line_and_the_remedy(name):
    content, line = REFUSED[name]
    with pytest.raises(BadInput, match=rf"rows\.csv, line {line}: .*Save the whole file as UTF-8"):
        read(content)


def test_a_gzip_file_that_is_cut_short_is_refused_with_the_line_that_it_ends_in(tmp_path):
    (file := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(f"question,answer\n{ASCII_ROWS}".encode())[:-8])
    with pytest.raises(BadInput, match="line 20002: the gzip file is cut short"):
        list(read_file(file, frozenset({"question"})))


def test_a_large_file_is_read_in_little_memory():
    read("é,1".encode("cp1252"))  # chardet loads its models
    stream = io.BytesIO((b"x" * 999 + b"\n") * 30_000 + "é,1".encode("cp1252"))
    tracemalloc.start()
    try:
        assert [line for line in read_lines(stream, "rows.csv") if not line.isascii()] == ["é,1"]
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()
