from concurrent.futures import ThreadPoolExecutor

import pytest
from math_verify.errors import TimeoutException

from stepwell.configs.env import EnvConfig
from stepwell.environments import math_reward
from stepwell.environments.reward_arguments import Completion
from stepwell.environments.rows import Row
from stepwell.errors import BadInput, RewardRaised, RunFailed
from tests.rewards import Rewards

SAMPLES = [
    Completion(Row(3, "Q", "4", {"question": "Q", "level": 2}), "rows.jsonl", "4", [1, 2]),
    Completion(Row(9, "R", "5", {"question": "R", "level": 3}), "rows.jsonl", "six", [3], "length"),
]
SOLUTION = "She has 48/2 = <<48/2=24>>24 left.\n#### 1,072"


@pytest.fixture
def rewards(tmp_path):
    def rewards(code, *entries, extra=None):
        (tmp_path / "r.py").write_text(code)
        entries = [{"function": f"{tmp_path}/r.py:{name}", "weight": weight} for name, weight in entries or [("f", 1)]]
        return Rewards(EnvConfig(rewards=entries), extra or {})

    return rewards


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def f(completion, answer): return completion == answer", [1, 0]),
        ("async def f(answer, completion): return completion == answer", [1, 0]),
        ("def f(prompt, level, finish_reason, unknown=10): return level + unknown + len(finish_reason)", [16, 19]),
        ("def f(prompts, completions, **kw): return [len(c) * k for c, k in zip(completions, kw['level'])]", [2, 9]),
        ("async def f(completions, completion_ids): return list(map(len, completion_ids))", [2, 1]),
        ("def f(data_source, solution_str, ground_truth, extra_info): return {'score': int(ground_truth)}", [4, 5]),
        ("import numpy\ndef f(extra): return numpy.float32(extra['bonus'])", [0.5, 0.5]),
    ],
)  # fmt: skip
def test_arguments_are_filled_by_name_in_every_form(rewards, code, expected):
    assert rewards(code, extra={"bonus": 0.5}).score(SAMPLES)["reward"] == expected


def test_the_reward_is_a_weighted_sum_and_unscorable_is_not_zero(rewards):
    code = "def f(level): return level\ndef g(level): return None if level == 3 else 1"
    scores = rewards(code, ("f", 2), ("g", -0.5)).score(SAMPLES)
    assert scores == {"reward": [3.5, None], "rewards/f": [2, 3], "rewards/g": [1, None]}


@pytest.mark.parametrize("value", ["float('nan')", "float('inf')", "'1'", "[1]"])
def test_a_result_that_is_no_number_names_the_function_and_the_row(rewards, value):
    with pytest.raises(RunFailed, match=r"r\.py:f returned .* for rows\.jsonl, line 9"):
        rewards(f"def f(level): return {value} if level == 3 else 0").score(SAMPLES)


def test_a_batch_function_must_score_every_completion(rewards):
    with pytest.raises(RunFailed, match="for 2 completions"):
        rewards("def f(completions): return [1]").score(SAMPLES)


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_function_that_raises_shows_the_user_s_own_traceback(rewards, keyword):
    with pytest.raises(RewardRaised, match=r"raised ZeroDivisionError on rows\.jsonl, line 9") as raised:
        rewards(f"{keyword} f(level):\n    return 1 / (level - 3)").score(SAMPLES)
    assert 'r.py", line 2, in f' in str(raised.value)
    assert "rewards.py" not in str(raised.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def ff(completion): pass", "has no function f. Did you mean ff"),
        ("\nimport no_such_module", "r.py, line 2: ModuleNotFoundError"),
        ("def f(:", "SyntaxError.*line 1"),
        ("def f(reply): pass", "line 3: has no column 'reply', which reward .*r.py:f takes as an argument"),
    ],
)
def test_a_function_that_can_t_work_is_refused_before_training(rewards, code, message):
    with pytest.raises(BadInput, match=message):
        rewards(code).check(SAMPLES[0].row, "rows.jsonl")


def test_a_function_is_never_handed_a_mask_in_place_of_a_secret(rewards):
    with pytest.raises(BadInput, match="Pass them again"):
        rewards("def f(extra): return 1", extra={"judge": "https://***@host/v1"})


def test_a_row_without_an_answer_is_refused_if_a_reward_needs_one():
    with pytest.raises(BadInput, match="line 7: has no answer, which reward math needs"):
        Rewards(EnvConfig(rewards=["math"]), {}).check(Row(7, "Q", None, {"question": "Q"}), "rows.jsonl")


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (SOLUTION, SOLUTION, 1),
        ("#### 1072", SOLUTION, 1),
        ("#### $1,072.00", SOLUTION, 1),
        ("#### 1072 clips", SOLUTION, 1),
        ("So it is \\boxed{1072}.", SOLUTION, 1),
        ("So it is \\boxed{\\$1{,}072}.", SOLUTION, 1),
        ("First 24, and then the total is 1,072.", SOLUTION, 1),
        ("\\boxed{1072}\n" + "And 5 more things. " * 2000, SOLUTION, 1),
        ("#### Step 1\nAdd them.\n#### Step 2\nThe answer is 1072.", SOLUTION, 1),
        ("\\boxed{5}, no: \\boxed{1072}", SOLUTION, 1),
        ("\\boxed{1072}, no: \\boxed{5}", SOLUTION, 0),
        ("It is 1072.\n#### 1073", SOLUTION, 0),
        ("#### -1072", SOLUTION, 0),
        ("24", SOLUTION, 0),
        ("", SOLUTION, 0),
        ("\\boxed{", SOLUTION, 0),
        ("\\boxed{0.5}", "\\frac{1}{2}", 1),
        ("\\boxed{\\frac{2}{4}}", "Half of it, so $\\boxed{1/2}$.", 1),
        ("\\boxed{1 + x^2}", "x^2+1", 1),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}", 1),
        ("\\boxed{3\\sqrt{2}}", "\\sqrt{8}", 0),
        ("The answer is 7", "007", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_math_finds_and_compares_the_final_answer(completion, answer, expected):
    assert math_reward.math(completion, answer) == expected


def test_math_works_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(math_reward.math, "\\boxed{0.5}", "\\frac{1}{2}").result() == 1


def test_a_grader_s_failure_is_not_a_wrong_answer(monkeypatch):
    def time_out(*args, **kwargs):
        raise TimeoutException

    monkeypatch.setattr(math_reward, "verify", time_out)
    assert math_reward.math("\\boxed{0.5}", "\\frac{1}{2}") is None
