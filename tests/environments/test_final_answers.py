"""What the built-in rewards take for a reply's answer, and when they call it right."""

import random
from decimal import Decimal

import pytest

from stepwell.configs.env import EnvConfig
from stepwell.environments.reward_arguments import Completion
from stepwell.environments.rows import Row
from tests.rewards import Rewards


def score(function, reply, answer=None, prefix="", columns=None, **args):
    sample = Completion(Row(1, "Q", answer, columns or {}), "rows", reply, reply_prefix=prefix)
    return Rewards(EnvConfig(rewards=[{"function": function, "args": args}]), {}).score([sample])["reward"][0]


@pytest.mark.parametrize(
    "frame",
    ["Answer: %s", "The answer is **%s**. Done.", "So we get %s in all.", "#### %s", "<answer>It is %s</answer>"],
)
@pytest.mark.parametrize(
    ("expression", "truth"),
    [
        (r"2\sqrt{7}", r"\sqrt{28}"),
        (r"2 \sqrt{7}", r"2\sqrt{7}"),
        ("2√7", r"2\sqrt{7}"),
        ("2*sqrt(7)", r"2\sqrt{7}"),
        ("2π", r"2\pi"),
        ("2*pi", r"2\pi"),
        (r"2 + \pi", r"\pi+2"),
        ("2x + 1", "1+2x"),
        ("2 - 3i", "2-3i"),
        ("2^{10}", "1024"),
        ("2³", "8"),
        (r"2\frac{1}{2}", "2.5"),
        ("2**10", "1024"),
        ("2½", "2.5"),
        ("2θ", r"2\theta"),
        ("2∛8", "4"),
        ("2e5", "200000"),
        ("2 x 10^5", "200000"),
        ("(2, 3)", "(2,3)"),
    ],
)
def test_math_takes_an_expression_whole_without_delimiters(frame, expression, truth):
    assert [score("math", frame % expression, each) for each in (truth, "2")] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        (r"Answer: 2$\sqrt{7}$", "2", 0),
        ("Answer: 2 or 3", "2", 0),
        ("Answer: 2, 3", "3, 2", 1),
        ("Answer: 5!", "120", 1),
        ("The answer is 5!", "5", 1),
        ("Answer: B. 18", "18", 1),
        ("Answer: $18/h", "18", 1),
        ("The answer is 18, i.e. 9*2", "18", 1),
        ("It is 18x faster.", "18", 1),
        ("Answer: 25 m²", "25", 1),
        ("The area is 25m^2.", "25", 1),
        ("She pays $5 a day, so 3 x 5 = $15.", "15", 1),
        ("Answer: 72 clips", "72", 1),
        ("答案是18。", "18", 1),
        ("Answer: 7:00", "7:00", 1),
        ("答案是2\\sqrt{7}。", "\\sqrt{28}", 1),
        (r"\boxed{2}", r"2\sqrt{7} meters", 0),
        (r"\boxed{4.1\times 10^{18}}", "4.1e18", 1),
        (r"\boxed{4.1\times 10^{18} \text{ J}}", "4.1E+18", 1),
        (r"So $E = 4.1\cdot 10^{18}$ J.", "4100000000000000000", 1),
        (r"\boxed{4.2\times 10^{18}}", "4.1e18", 0),
        ("It is 4.1e18 joules.", r"$4.1 \times 10^{18}$", 1),
        (r"\boxed{9\times 10^{-22}}", r"3\times 10^{-22}", 0),
        (r"\boxed{x = 9\times 10^{-22}}", r"3\times 10^{-22}", 0),
        (r"\boxed{9\times 10^{-22} x}", r"3\times 10^{-22} x", 0),
        (r"\boxed{(1, 0.0000001)}", "(1, 0.0000002)", 0),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}", 0),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}", 1),
        (r"\boxed{1 - 10^{-30}}", "1 - 10^{-20}", 0),
        ("It is 0 then.", "1e-9", 0),
        ("It is 3 × 10⁻²² J.", "3e-22", 1),  # noqa: RUF001
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{1.0000001}", "1", 0),
        (r"\boxed{-1+2e}", "2e-1", 1),
        (r"\boxed{\frac15}", "2e-1", 1),
        (r"\boxed{2, 1}", "1,2", 1),
        (r"\boxed{0.5\%}", "50%", 0),
        (r"\boxed{0.125}", "12,5 %", 1),
        (r"\boxed{12.5}", "12.5%", 1),
        (r"\boxed{0.5}", [r"$\frac{1}{2}$"], 1),
        (r"\boxed{0.5}", ["3", 0.5], 1),
        (r"\boxed{4}", ["3", 0.5], 0),
        (r"\boxed{84, 69}", ["$69$,$84$"], 1),
        (r"\boxed{2n}", "['$2 n$']", 1),
        (r"\boxed{1}", "[1, 2]", 0),
        (r"\boxed{2k}", "$2 k$", 1),
        (r"\boxed{4}", "$4 R$", 0),
        (r"\boxed{2,5}", r"\frac{5}{2}", 0),
        (r"\boxed{-1,0}", "-1", 0),
        (r"\boxed{12,50}", "12,5", 1),
        (r"\boxed{2019}", "2019!", 0),
        (r"\boxed{10!}", "10", 0),
        (r"\boxed{x^2+1}", "x**2+1", 1),
        (r"\boxed{1.234\times10^{-4} \text{ m}}", r"1.23\times10^{-4}", 0),
        ("**Answer:**\n\n1. She has 16 eggs.\n2. She sells 9.\n\nSo she makes 18 dollars.", "18", 1),
        ("Answer:\n1. She has 16 eggs.\nSo she makes $18.", "1", 0),
        (r"\boxed{5}" + "\\boxed{" * 20_000, "5", 1),
    ],
    ids=lambda value: str(value)[:24],
)
def test_math_compares_values(reply, answer, expected):
    assert score("math", reply, answer) == expected


def test_math_tells_numbers_apart_at_every_scale():
    rng = random.Random(0)
    for exponent in (-300, -40, -22, -9, -7, -5, -1, 3, 15, 18, 40, 300):
        mantissa = Decimal(rng.randint(101, 998)) / 100
        truths = [f"{mantissa}e{exponent}", rf"$y = {mantissa} \times 10^{{{exponent}}}$"]
        for truth in truths:
            for frame in (r"\boxed{%s \times 10^{%d}}", r"Thus $%s \cdot 10^{%d} \text{ kg}$.", "We get %se%d then."):
                replies = [frame % (each, exponent) for each in (mantissa, mantissa + Decimal("0.01"))]
                assert [score("math", reply, truth) for reply in replies] == [1, 0], (replies, truth)


@pytest.mark.parametrize("function", ["math", "exact_match"])
@pytest.mark.parametrize(
    ("saved", "right", "wrong"),
    [
        ("18.0", "18", "180"),
        ("1e+21", "1" + "0" * 21, "1"),
        ("1.0E-7", "0.0000001", "0.0000002"),
        ("1.25E+01", "12.5", "1.25"),
        ("1,25E+01", "12.5", "1250"),
        ("0.30000000000000004", "0.3", "0.31"),
        ("0.10000000149011612", "0.1", "0.10001"),
        ("12,5", "12.5", "125"),
        ("0,125", "0.125", "125"),
        ("1,000", "1000", "1"),
        ("1.234,5", "1234.5", "1.2345"),
        ("1.234.567", "1234567", "1.234"),
        ("1\N{NO-BREAK SPACE}234,5", "1,234.5", "234.5"),
        ("1\N{NARROW NO-BREAK SPACE}234", "1234", "235"),
        ("1'234.50", "1234.5", "1"),
        ("12,34,567", "1234567", "12"),
        ("\N{MINUS SIGN}5", "-5", "5"),
        ("5-", "-5", "5"),
        ("18,00 kr", "18", "1800"),
        ("R$ 18,00", "18", "1800"),
        ("CHF 1'234.50", "1234.5", "1"),
        ("\N{LEFT-TO-RIGHT MARK}-18", "-18", "18"),
        ("12,50 €", "12.5", "1250"),
        ("\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT TWO}", "12", "1"),
    ],
)
def test_a_numeric_answer_grades_right_however_it_was_saved(function, saved, right, wrong):
    assert [score(function, f"Answer: {each}", saved) for each in (right, wrong)] == [1, 0]
    if function == "math":
        assert [score(function, f"That makes {each} in all.", saved) for each in (right, wrong)] == [1, 0]


@pytest.mark.parametrize("function", ["math", "exact_match"])
@pytest.mark.parametrize(
    ("saved", "mark", "right", "wrong"),
    [("1,234", ",", "1.234", "1234"), ("1.234", ",", "1234", "1.2"), ("1,234", ".", "1234", "1.234")],
)
def test_decimal_mark_settles_an_ambiguous_answer(function, saved, mark, right, wrong):
    assert [score(function, rf"\boxed{{{each}}}", saved, decimal_mark=mark) for each in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "answer"), [("3.1", "3.10"), ("18.0", "18"), ("7", "007"), ("12", "12 Monkeys"), ("a", '["a", "b"]')]
)
def test_exact_match_keeps_codes_versions_and_names_as_text(reply, answer):
    assert score("exact_match", reply, answer) == 0


@pytest.mark.parametrize(
    ("function", "args"), [("math", {}), ("exact_match", {}), ("regex", {"pattern": r"\d"}), ("multiple_choice", {})]
)
@pytest.mark.parametrize(
    ("prefix", "reply", "says_five"),
    [
        ("", r"<think>Maybe \boxed{8}. No.</think>5", 1),
        ("<think>\n", r"Maybe \boxed{8}. No.</think>5", 1),
        ("", r"Maybe \boxed{8}. No.</think>5", 1),
        ("<think>\n\n</think>\n\n", "5", 1),
        ("", r"[THINK]Answer: 8[/THINK]5", 1),
        ("", r"\boxed{5}<think>Or \boxed{8}?</think>", 1),
        ("", "<think>Maybe 8.</think>5</think>", 1),
        ("", "<thought>Answer: 8</thought>5", 1),
        ("<think>", "Maybe 8. <answer>5</answer>", 1),
        ("It is \\boxed{", "5}", 1),
        ("", r"<think>Maybe \boxed{8}", 0),
        ("<think>\n", r"Maybe \boxed{8}", 0),
        ("", r"<think>Maybe \boxed{8}</think>", 0),
    ],
)
def test_an_answer_within_reasoning_does_not_count(function, args, prefix, reply, says_five):
    args = {"pattern": r"(\d)"} if args else {}
    found = [score(function, reply, answer, prefix, {"choices": [5, 8]}, **args) for answer in ("5", "8")]
    assert found == [says_five, 0]


def test_math_finds_the_answer_in_the_prose_after_the_reasoning():
    assert [score("math", r"<think>Maybe \boxed{8}. No.</think>It is 5.", each) for each in "58"] == [1, 0]


def test_a_regex_that_names_the_tags_sees_them():
    assert score("regex", "8</think> 5", "5", "<think>", pattern=r"<think>.*</think> (\d)") == 1
    assert [score("regex", each, None, "<think>", pattern="<think>.+</think>") for each in ("a</think>", "a")] == [1, 0]
    assert score("regex", "No.", None, "Please", pattern="please") == 0


@pytest.mark.parametrize(
    ("prefix", "reply", "args", "expected"),
    [
        ("<think>\n", "Hm.</think>\n<answer>4</answer>", {}, 1),
        ("Let me see.\n<think>", "Hm.</think><answer>4</answer>", {}, 1),
        ("<think>\n\n</think>\n\n", "<answer>4</answer>", {}, 1),
        ("", "Hm.</think><answer>4</answer>", {}, 0),
        ("<think>\n", "<answer>4</answer>", {}, 0),
        ("<think>\n", "<think>Hm.</think><answer>4</answer>", {}, 0),
        ("<think>\n\n</think>\n\n", "4", {"pattern": r"\d+"}, 1),
        ("<think>\n", "Hm.</think>4", {"pattern": r"[^<]*</think>\d"}, 1),
        ('{"a":', " 4}", {"pattern": r'\{"a": \d\}'}, 1),
    ],
)
def test_format_counts_what_the_prompt_opened(prefix, reply, args, expected):
    assert score("format", reply, None, prefix, **args) == expected


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"choices": ["E. coli", "Yeast"]}, "E. coli"),
        ({"choices": ["Paris", "Rome"]}, "0.0"),
        ({"choices": ["x", "y"]}, "x"),
        ({"choices": "['Paris' 'Rome']"}, "0"),
        ({"options": ["Paris", "Rome"]}, "Paris"),
        ({"choices": {"text": ["Paris", "Rome"], "label": ["1", "2"]}}, "1"),
        ({"choices": {"A": "Paris", "B": "Rome"}}, ["Paris"]),
    ],
)
def test_multiple_choice_reads_choices_as_datasets_hold_them(columns, answer):
    assert [score("multiple_choice", letter, answer, columns=columns) for letter in "AB"] == [1, 0]
