import pytest

from stepwell.configs.env import EnvConfig
from stepwell.environments.reward_arguments import Completion
from stepwell.environments.rows import Row
from stepwell.errors import BadInput, RewardRaised
from tests.rewards import Rewards

LONG = "Let me think about 12 more things.\n" * 3000


def rewards(function, **args):
    return Rewards(EnvConfig(rewards=[{"function": function, "args": args}]), {})


def score(scorer, reply, answer=None, **columns):
    return scorer.score([Completion(Row(1, "Q", answer, columns), "rows", reply, environment_reward=0.25)])["reward"][0]


@pytest.mark.parametrize(
    ("function", "args", "reply", "answer", "expected"),
    [
        ("exact_match", {}, " paris. ", "Paris", 1),
        ("exact_match", {"ignore_case": False}, "paris", "Paris", 0),
        ("exact_match", {}, f"{LONG}<answer>St. Paul</answer>{LONG}", ["Minneapolis", "St. Paul"], 1),
        ("exact_match", {}, f"{LONG}The answer is **Paris**. It is big.\n{LONG}", "Paris", 1),
        ("exact_match", {}, "\\boxed{\\text{Paris}}", "Paris", 1),
        ("exact_match", {}, "So:\n#### 18", "9 * 2\n#### 18", 1),
        ("exact_match", {}, "Paris or Rome", "Paris", 0),
        ("exact_match", {}, "7", "007", 0),
        ("regex", {"pattern": r"= (\d+)"}, f"x = 3, no, x = 4\n{LONG}", "4", 1),
        ("regex", {"pattern": r"= (\d+)"}, "x = 4, no, x = 3", "4", 0),
        ("regex", {"pattern": "please"}, f"{LONG}Please", None, 1),
        ("multiple_choice", {}, "(b)", "B", 1),
        ("multiple_choice", {}, "B. Rome", "B", 1),
        ("multiple_choice", {}, f"{LONG}Answer: B\n{LONG}", "b", 1),
        ("multiple_choice", {}, "Not A. The answer is (B) because of that.", "1", 1),
        ("multiple_choice", {}, "\\boxed{B}", "Rome", 1),
        ("multiple_choice", {}, "The answer is Rome.", "B", 1),
        ("multiple_choice", {}, "A city", "A", 0),
        ("multiple_choice", {}, "Answer: A or B", "A", 0),
        ("multiple_choice", {}, "Answer: A, B, C", "A", 0),
        ("format", {}, f"<think>{LONG}</think>\n<answer>4</answer>\n", None, 1),
        ("format", {}, "<think>a</think><answer>4</answer><answer>5</answer>", None, 0),
        ("format", {"pattern": r"\d+"}, "4 apples", None, 0),
        ("math", {}, f"<answer>1/2</answer>{LONG}", "0.5", 1),
        ("environment", {}, "", None, 0.25),
    ],
    ids=lambda value: str(value)[:16],
)
def test_built_ins_score_the_final_answer_wherever_it_stands(function, args, reply, answer, expected):
    assert score(rewards(function, **args), reply, answer, choices=["Paris", "Rome"]) == expected


def test_a_true_answer_that_is_no_choice_is_an_error():
    with pytest.raises(RewardRaised, match="not a letter"):
        score(rewards("multiple_choice"), "A", "Rome")


def test_reasoning_gym_scores_with_the_task_s_own_scorer():
    entry = pytest.importorskip("reasoning_gym").create_dataset("leg_counting", size=1, seed=1)[0]
    replies = [f"{LONG}<answer>{entry['answer']}</answer>", f"\\boxed{{{entry['answer']}}}", "none"]
    assert [score(rewards("reasoning_gym"), each, reasoning_gym="leg_counting", **entry) for each in replies] == [
        1,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        ("regex", {}, "args.pattern is not set"),
        ("regex", {"pattern": "("}, "args.pattern should be a valid regular expression"),
        ("regex", {"pattern": "(a)"}, "has no answer"),
        ("format", {"patern": "a"}, "unknown argument 'patern'.*It takes pattern"),
        ("math", {"strict": True}, "unknown argument 'strict'"),
        ("judge", {"model": "m"}, "args.url is not set"),
        ("judge", {"model": "m", "url": "http://***@127.0.0.1"}, "Pass them again"),
        ("judge", {"model": "m", "url": "http://127.0.0.1", "api_key_env": "NOT_SET_HERE"}, "variable that is set"),
        ("judge", {"model": "m", "url": "http://127.0.0.1", "prompt_template": "{completion}{rubric}"}, "'rubric'"),
    ],
)
def test_args_that_can_t_work_are_refused_before_training(function, args, message):
    with pytest.raises(BadInput, match=message):
        rewards(function, **args).check(Row(1, "Q", None, {}), "rows")


def test_a_user_s_function_gets_its_args_and_may_name_trl_s_trainer_state(tmp_path):
    (tmp_path / "r.py").write_text(
        "def f(completions, trainer_state, bonus, **kwargs):\n"
        "    return [trainer_state.global_step if text == 'look' else bonus for text in completions]"
    )
    scorer = rewards(f"{tmp_path}/r.py:f", bonus=2)
    scorer.check(Row(1, "Q", None, {}), "rows")
    assert score(scorer, "a") == 2
    with pytest.raises(RewardRaised, match=r"stepwell has no trainer_state\.global_step"):
        score(scorer, "look")
