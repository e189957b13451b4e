import datetime
import decimal
import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from stepwell.configs.encodings import MAX_ROW
from stepwell.configs.inputs import DataConfig
from stepwell.environments.datasets import Dataset, copy_datasets
from stepwell.errors import BadInput

PAIRS = [("Où, “là”?", "007"), ('Say "a"\nthen b', "1/2"), ("C; D", "1,000")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Où, “là”?",007\n"Say ""a""\nthen b",1/2\nC; D,"1,000"\n'
SEMICOLONS = 'question;answer\nOù, “là”?;007\n"Say ""a""\nthen b";1/2\n"C; D";1,000\n'
TSV = 'question\tanswer\nOù, “là”?\t007\n"Say ""a""\nthen b"\t1/2\nC; D\t1,000\n'
CHAT = [{"role": "user", "content": "Q"}]


def parquet_of(table):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, **settings):
        if content is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        info = copy_datasets(DataConfig(train=str(tmp_path / name), **settings), tmp_path)
        return list(Dataset(tmp_path, "train")), info

    return read


SAME = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "lines.txt": JSONL,
    "lines.jsonl.gz": gzip.compress(JSONL.encode()),
    "windows.jsonl": JSONL.encode("cp1252"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "rows.parquet": parquet_of(pyarrow.Table.from_pylist(ROWS)),
    "rows.csv": CSV,
    "rows.tsv": TSV,
    "tabs.CSV": TSV,
    "rows.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "blank.csv": "\n" + CSV.replace("007\n", "007\n\n,\n") + " \n",
    "title.csv": "Question\nExported Jan 5, 2024\n,\n" + CSV,
    "padded.csv": "Sums;;\n" + SEMICOLONS.replace("answer\n", "answer;\n").replace("007", "007;"),
    "spaces.csv": CSV.replace("question,answer", " question ,answer "),
    "typed.csv": CSV.replace(",answer", ", answer").replace(",007", ", 007").replace(',"1', ', "1'),
    "joined.csv": CSV.replace("007\n", "007\nquestion,answer\n"),
} | {f"{name}.csv": CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows_read_the_same_however_they_were_saved(read, name):
    rows, info = read(name, SAME[name])
    assert [(row.prompt, row.answer) for row in rows] == PAIRS
    assert info["train"].digest == read("clean.jsonl", JSONL)[1]["train"].digest


@pytest.mark.parametrize(
    ("text", "settings", "prompt"),
    [
        ("QUESTION;Answer\nQ;A", {}, "Q"),
        (",question,answer\n0,Q,A", {}, "Q"),
        ("My sums\nq;a\nQ;A", {"prompt_key": "q", "answer_key": "a"}, "Q"),
        ("x,y,target\n1,2,A", {"prompt_template": "{x}+{y}"}, "1+2"),
        ('prompt,answer\n"[{""role"": ""user"", ""content"": ""Q""}]",A', {}, CHAT),
        (f"prompt\treward_model\n{CHAT}\t{ {'ground_truth': 'A'} }", {}, CHAT),
    ],
)
def test_a_table_s_columns_are_found(read, text, settings, prompt):
    assert [(row.prompt, row.answer) for row in read("t.csv", text, **settings)[0]] == [(prompt, "A")]


def test_a_long_array_is_read_in_pieces_and_keeps_its_line_numbers(read):
    records = [{"question": "Q" * (200_000 if n == 7 else 1), "answer": n} for n in range(5000)]
    rows, _ = read("long.json", json.dumps(records, indent=1))
    assert [(row.line, row.answer) for row in rows] == [(2 + 4 * n, str(n)) for n in range(5000)]


def test_parquet_values_become_plain_json(read):
    columns = {
        "prompt": [CHAT],
        "reward_model": [{"ground_truth": decimal.Decimal("1.50")}],
        "day": [datetime.date(2024, 1, 2)],
        "share": pyarrow.array([0.1], pyarrow.float32()),
        "gaps": [[float("nan")]],
        "raw": [b"ab"],
        "map": pyarrow.array([[("k", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "free": pyarrow.array(['{"a": [1]}'], pyarrow.json_()),
    }
    (row,), _ = read("rows.parquet", parquet_of(pyarrow.table(columns)))
    assert (row.prompt, row.answer) == (CHAT, "1.50")
    assert [row.columns[name] for name in list(columns)[2:]] == ["2024-01-02", 0.1, [None], "ab", {"k": 1}, {"a": [1]}]


@pytest.mark.parametrize("source", ["parts[1]", "parts[1]/*.*s*", "parts[1]/**/?.*"])
def test_several_files_are_read_in_order_and_each_row_knows_its_own(read, tmp_path, source):
    read("parts[1]/b.csv", CSV)
    read("parts[1]/a.jsonl", '\n{"problem": "first"}')
    (tmp_path / "parts[1]/README.md").write_text("About")
    rows, info = read(source)
    places = [(info["train"].source_of(row).removeprefix(f"{tmp_path}/parts[1]/"), row.line) for row in rows]
    assert places == [("a.jsonl", 2), ("b.csv", 2), ("b.csv", 3), ("b.csv", 5)]
    (tmp_path / "parts[1]/c.csv").write_text("question,answer\n,1")
    with pytest.raises(BadInput, match=r"c\.csv, line 2: the prompt"):
        read(source)


def test_a_folder_s_test_file_is_never_trained_on(read):
    read("set/train.csv", CSV)
    read("set/test.csv", "question\nQ")
    _, info = read("set", validation="auto")
    assert (info["train"].rows, info["validation"].rows) == (3, 1)
    read("set/more.csv", CSV)
    with pytest.raises(BadInput, match=r"more\.csv belongs to none"):
        read("set")


def test_folders_from_save_to_disk_are_read(read, tmp_path):
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows, test=rows.select([2])).save_to_disk(tmp_path / "both", num_shards={"train": 2})
    _, info = read("both", validation="auto")
    assert info["train"].digest == read("clean.jsonl", JSONL)[1]["train"].digest
    assert info["validation"].digest == read("both/test")[1]["train"].digest
    assert [row.answer for row in read("both/test")[0]] == ["1,000"]


BROKEN = {
    "total.csv": (CSV + "Total,672\n\n", "line 6: looks like a row of totals"),
    "fence.jsonl": (f"```json\n{JSONL}```\n", "line 1 holds a comment or a Markdown fence"),
    "long.csv": (CSV + "E,1,000\n", "line 6: has 3 cells, but the header in line 1 has 2"),
    "short.csv": ("Title\n" + CSV + "E\n", "line 7: has 1 cell, but the header in line 2 has 2"),
    "quote.csv": (CSV + '"E,1\nF,2\n', "line 6: a quote is not closed"),
    "twice.csv": ("question,answer,Answer\nQ,1,2", "line 1: has the column 'Answer' twice"),
    "headless.csv": ("Q,1\ninput,2\nR,3", "line 2: no prompt column among Q, 1"),
    "empty.csv": ("question,answer\n", "has no rows"),
    "chat.csv": ('prompt\tanswer\n[{"role": "user"\t1', "line 2: .* is not valid JSON"),
    "mixed.csv": (CSV.encode() + "é,1".encode("cp1252"), "line 2: is not valid CP1252, .* mixes encodings"),
    "russian.csv": (b"question\n" + "длинный".encode("cp1251"), "line 2: .* not UTF-8, UTF-16 or Windows-1252"),
    "odd.csv": (CSV.encode("utf-16")[:-1], "is not valid UTF-16"),
    "sheet.csv": (b"PK\x03\x04...", "is a spreadsheet"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], r"line \d: the gzip file is cut short"),
    "cut.parquet": (SAME["rows.parquet"][:-20], "can't be read as Parquet"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "the array is never closed"),
    "comma.json": ('[{"question": "Q"}\n{"question": "R"}]', "line 2: .*a comma is missing"),
    "twice.jsonl": (JSONL + '{"question": "Q", "question": "R"}', "line 4: .*the key 'question' twice"),
    "deep.jsonl": ('{"question": "Q", "x": ' + "[" * 101 + "]" * 101 + "}", "line 1: is nested deeper"),
    "deeper.jsonl": ('{"question": "Q", "x": ' + "[" * 100_000, "line 1: is nested deeper"),
    "none*.csv": (None, "no file matches"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_line_and_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(BadInput, match=message) as refusal:
        read(name, content)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '\n{"question": "%s"}'), ("a.json", '[\n{"question": "%s"}]'), ("a.csv", "question\n%s")],
)
def test_a_row_past_the_size_limit_is_refused(read, name, form):
    with pytest.raises(BadInput, match="line 2: is larger than the limit of 16 MiB"):
        read(name, form % ("x" * (MAX_ROW + 1)))
