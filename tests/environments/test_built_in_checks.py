"""Rows that a built-in reward can't grade right are refused, with their line and the remedy."""

import pytest

from stepwell.environments.built_in.choices import MultipleChoice
from stepwell.environments.built_in.text import ExactMatch
from stepwell.environments.math_reward import Math
from stepwell.environments.rows import Row
from stepwell.errors import BadInput

CITIES = {"choices": ["Paris", "Rome"]}


def check(reward, answers, source="rows.jsonl", prompt="Which?", columns=None, system_prompt=None):
    for line, answer in enumerate(answers, 1):
        row = Row(line, prompt, answer, {"question": prompt, "answer": answer, **(columns or {})})
        reward.check_row(row, str(source), system_prompt)
    reward.check_rows_together()


@pytest.mark.parametrize("reward", [Math, ExactMatch])
@pytest.mark.parametrize("ambiguous", ["3,142", "70.000"])
def test_a_number_with_two_readings_is_refused_beside_a_decimal_comma(reward, ambiguous):
    with pytest.raises(BadInput, match=r"rows.jsonl, line 2: .* is ambiguous.*line 3 has '2,5'.*decimal_mark"):
        check(reward(), ["4", ambiguous, "2,5"])
    check(reward(decimal_mark=","), ["4", ambiguous, "2,5"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_number_with_two_readings_is_refused_in_a_table_with_semicolons(tmp_path, encoding):
    file = tmp_path / "rows.csv"
    file.write_text('question,answer\nA; B?,"1,234"\n', encoding)
    check(Math(), ["1,234"], file)
    file.write_text("Title\nquestion;answer\nWhich?;1,234\n", encoding)
    check(Math(), ["1,234", "0.5"], file)
    with pytest.raises(BadInput, match=r"line 1: the answer '1,234' is ambiguous.*semicolons"):
        check(Math(), ["1,234"], file)


def test_the_answers_of_gsm8k_and_math_pass():
    check(Math(), ["(1,2)", "3"])
    check(Math(), ["1,000", "18", "So.\n#### 1,072"])
    check(Math(), ["1,2", "10,000", "(1,2)", "(5)", r"\frac{1}{2}", ["$2$"]])


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("(5)", "brackets may mean a negative"),
        ("($1,234.50)", "brackets may mean a negative"),
        ("02-Jan", "is a date"),
        ("#DIV/0!", "an error or a missing value"),
        ("NaN", "an error or a missing value"),
        ("1.23457E+11", "last digits"),
        ({"value": 4}, "data.answer_key"),
        ([], "no text, number or list"),
    ],
)
def test_math_refuses_an_answer_that_it_can_t_read_right(answer, message):
    with pytest.raises(BadInput, match=f"line 2: .*{message}"):
        check(Math(), ["4", answer])


@pytest.mark.parametrize(
    ("columns", "template"),
    [
        (CITIES, r"\{choices:lettered\}"),
        ({"options": "['Paris', 'Rome']"}, r"\{options:lettered\}"),
        ({"A": "Paris", "B": "Rome", "C": "Oslo"}, r"A. \{A\}\\nB. \{B\}\\nC. \{C\}"),
    ],
)
def test_a_prompt_without_the_choices_is_refused(columns, template):
    with pytest.raises(BadInput, match=rf"line 1: the prompt lacks the choices.*prompt_template: .*{template}"):
        check(MultipleChoice(), ["B"], prompt="Is Paris in a Roman province?", columns=columns)


def test_a_prompt_may_show_the_choices_in_any_way():
    for prompt in ("Paris or **rome**?", "Which?\nA. Parigi\nB. Roma", [{"role": "user", "content": "Paris, Rome"}]):
        check(MultipleChoice(), ["B"], prompt=prompt, columns=CITIES)
    check(MultipleChoice(), ["B"], columns=CITIES, system_prompt="Say Paris or Rome.")
    check(MultipleChoice(), ["B"])


@pytest.mark.parametrize("answer", ["2", "C", "Oslo", "-1"])
def test_an_answer_that_is_none_of_the_choices_is_refused(answer):
    with pytest.raises(BadInput, match=r"line 2: .*not a letter, an index from 0 or the text of one of the row's 2"):
        check(MultipleChoice(), ["1", answer], prompt="Paris or Rome?", columns=CITIES)


def test_a_number_that_may_be_an_index_or_an_entry_is_refused_where_other_rows_give_entries():
    row = {"prompt": "2, 4 or 8?", "columns": {"choices": [2, 4, 8]}}
    check(MultipleChoice(), ["0", "2"], **row)
    with pytest.raises(BadInput, match=r"line 1: the answer 2 is ambiguous.*line 2"):
        check(MultipleChoice(), ["2", "8"], **row)
