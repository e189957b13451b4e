import random
import re

import pytest

from stepwell.environments.ages import exact, partial, rows

PROMPT = re.compile(r"(\w+) is ([1-9]\d), (\w+) is ([1-9]\d) and (\w+) is ([1-9]\d)\. How old is (\w+)\?")


def people(row):
    *facts, asked = PROMPT.fullmatch(row["prompt"]).groups()
    return dict(zip(facts[::2], facts[1::2], strict=True)), asked


@pytest.mark.parametrize(("split", "count"), [("train", 2000), ("validation", 100)])
def test_rows_ask_for_one_of_three_distinct_ages(split, count):
    assert len({row["prompt"] for row in rows(split)}) == count
    for row in rows(split):
        ages, asked = people(row)
        assert len(set(ages.values())) == 3
        assert row["answer"] == ages[asked]


def test_validation_uses_other_names():
    train, validation = ({name for row in rows(s) for name in people(row)[0]} for s in ("train", "validation"))
    assert not train & validation


def test_rows_are_fixed_and_leave_the_global_random_state_alone():
    state = random.getstate()
    assert rows("train") == rows("train")
    assert random.getstate() == state
    assert rows("train")[0] == {
        "prompt": "Bob is 71, Frank is 76 and Nick is 12. How old is Nick?",
        "answer": "12",
    }


@pytest.mark.parametrize(
    ("completion", "finish_reason", "credit"),
    [
        ("75", "stop", 1),
        ("Nick is 75.", "stop", 1),
        ("Nick is 75 and", "length", 0.5),
        ("We know that Nick is 75 and", "length", 0.25),
        ("Nick is 43 and", "length", 0.25),
        ("Nick is 43.", "stop", 0.5),
        ("Nick is 175.", "stop", 0.5),
        ("Nick is 75.5", "stop", 0.5),
        ("Maria is 43, Nick is 75.", "stop", 0),
        ("75 75", "stop", 0),
        ("Maria is 43, Nick is 7", "length", 0),
        ("", "stop", 0),
    ],
)
def test_only_a_finished_reply_with_just_the_right_number_gets_full_credit(completion, finish_reason, credit):
    assert partial(completion, "75", finish_reason) == credit
    assert exact(completion, "75", finish_reason) == (credit == 1)
