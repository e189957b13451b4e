"""Episodes of tools and environments."""

import asyncio
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from stepwell.errors import BadInput, RewardRaised, RunFailed
from tests.project import still_running, wait_until
from tests.tiny import CHAT_TEMPLATE
from tests.workers.rollout.scripted import scripted

CALCULATOR = f"env.tools=[{Path(__file__).parents[3]}/examples/calculator/tools.py:calculate]"
TURNS = "grpo.max_rollout_turns=3"

TOOLS = """\
import asyncio, ctypes, os, signal, sqlite3, subprocess, time
from pathlib import Path

HERE = Path(__file__).parent
DATABASE = sqlite3.connect(HERE / "shared.db")
IMPORTED_IN, LOOPS = os.getpid(), []


def act(how):
    if how == "hang":
        (HERE / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    if how == "hang in C":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(600)
    if how == "exit":
        os._exit(3)
    while how == "flood":
        print("x" * 2**20)
    return "y" * 10**7 if how == "long" else {"city": "Zürich 東京"}


def plain(how: str):
    \"""Acts.\"""
    if how == "script":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return [asyncio.run(asyncio.sleep(0, DATABASE.execute("select 1").fetchone()[0])), IMPORTED_IN == os.getpid()]
    if how == "meet":
        (HERE / f"plain-{os.getpid()}").touch()
        while len(list(HERE.glob("plain-*"))) < 4:
            time.sleep(0.01)
    return act(how)


async def waiting(how: str):
    \"""Acts.\"""
    LOOPS.append(asyncio.get_running_loop())
    while how == "meet" and len(LOOPS) < 40:
        await asyncio.sleep(0.01)
    await asyncio.sleep({"wait": 600, "pause": 0.2}.get(how, 0))
    return len(set(LOOPS)) if how in ("meet", "loops") else act(how)


class Counter:
    def reset(self):
        self.count = 0

    def step(self, reply):
        self.count += 1
        return "More.", self.count, self.count == 2
"""
RESULT = '{"city": "Zürich 東京"}'


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def acting(name, how):
    return [call(name, how=how), "Done."]


def results(episode):
    return [turn["content"] for turn in episode.rows[0].turns if turn["role"] == "tool"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("tools")).joinpath("tools.py").write_text(TOOLS)
    return folder


@pytest.fixture(scope="module")
def calculator(tiny_model):
    with scripted(tiny_model, CALCULATOR, TURNS) as each:
        yield each


@pytest.fixture(scope="module", params=["plain", "waiting"])
def tools(request, tiny_model, folder):
    settings = f"env.tools=[{folder}/tools.py:{request.param}]", "env.max_concurrency=64", TURNS
    with scripted(tiny_model, *settings) as each:
        each.name = request.param
        yield each


def limit(each, **seconds):
    recipe = each.engine._recipe
    env = recipe.env.model_copy(update={"tool_timeout_s": None, "episode_timeout_s": 1800} | seconds)
    each.engine._recipe = recipe.model_copy(update={"env": env})


@pytest.mark.parametrize("knows_tools", [False, True])
def test_a_tool_s_result_is_added_to_the_very_tokens_that_were_sampled(tiny_model, knows_tools):
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" * knows_tools + CHAT_TEMPLATE
    texts = [call("calculate", expression="6 * (3 + 4)"), "It is 42."]
    with scripted(tiny_model, CALCULATOR, TURNS, f"policy.tokenizer.chat_template={template}") as each:
        (row,), asked = (episode := each.run(texts)).rows, each.asked
    result = "tool\n42" if knows_tools else "user\n<tool_response>42</tool_response>"
    assert each.tokenizer.decode(row.ids) == f"{texts[0]}</s><turn>{result}</s><turn>assistant\n{texts[1]}</s>"
    assert asked[1].prompt_ids == row.prompt_ids + row.ids[: -len(texts[1]) - 1] and asked[0].seed != asked[1].seed
    assert [logprob == -1 for logprob in row.logprobs] == row.is_generated
    assert episode.completion == "\n".join(texts) and row.prompt.count("Works out an arithmetic") == 1
    assert [(span.kind, span.is_error) for span in episode.trace.spans] == [("reply", 0), ("tool", 0), ("reply", 0)]
    assert (episode.trace.spans[1].input, episode.trace.spans[1].output) == ({"expression": "6 * (3 + 4)"}, "42")


def test_an_episode_ends_at_its_last_turn(calculator):
    episode = calculator.run([call("calculate", expression="1")] * 9)
    assert (len(calculator.asked), episode.trace.ending, episode.rows[0].finish_reason) == (3, "max_turns", "stop")
    assert episode.rows[0].is_generated[-1]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("No call.", []),
        (call("calculate", expression="1+1") + " and " + call("calculate", expression="1/4"), ["2", "0.25"]),
        ('{"name": "calculate", "parameters": {"expression": "-2*3"}}', ["-6"]),
        (call("calculate", expression="1/0"), ["Error: ZeroDivisionError"]),
        (call("calculate", expression="open(1)"), ["Error: ValueError: only numbers"]),
        (call("calculate", expression=[1]), ["Error: ValidationError"]),
        (call("calculate", expression="\ud800"), ["Error: "]),
        (call("other", expression="1"), ["Error: there is no such tool"]),
        ("<tool_call>{oops", ["Error: a call is JSON"]),
        (f"<think>{call('calculate', expression='1')}</think>No.", []),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_each_call_gets_its_result_or_an_error_to_learn_from(calculator, reply, expected):
    found = results(episode := calculator.run([reply, "Done."]))
    assert len(found) == len(expected) and all(map(str.startswith, found, expected)) and episode.model_dump_json()


def test_episodes_run_at_once_and_async_ones_on_one_loop(tools):
    count = 4 if tools.name == "plain" else 40  # each call returns only once all have begun
    episodes = tools.run_all([acting(tools.name, "meet")] * count)
    assert [results(each) for each in episodes] == [[RESULT if tools.name == "plain" else "1"]] * count
    if tools.name == "plain":  # on the main thread, with no loop running, and with a connection of its own
        assert {results(each)[0] for each in tools.run_all([acting("plain", "script")] * 3)} == {"[1, true]"}
    else:
        assert results(tools.run(acting("waiting", "loops"))) == ["1"]


@pytest.mark.parametrize(("how", "detail"), [("exit", "died (exit status 3)"), ("flood", "printed more than")])
def test_a_tool_that_exits_or_floods_costs_one_episode(tools, how, detail, monkeypatch):
    monkeypatch.setattr("stepwell.environments.output.os.write", lambda _, data: len(data))
    culprit, *others = tools.run_all([acting(tools.name, each) for each in (how, "pause", "pause")])
    assert culprit.trace.ending == "crash" and detail in culprit.trace.detail
    assert [(each.trace.ending, results(each)) for each in others] == [("done", [RESULT])] * 2


def test_a_result_that_does_not_fit_ends_the_episode(tools):
    episode = tools.run(acting(tools.name, "long"))
    assert (episode.trace.ending, all(episode.rows[0].is_generated)) == ("length", True)
    assert len(episode.model_dump_json()) < 50_000


def test_a_call_that_hangs_is_killed_with_its_children_and_the_model_is_told(tools, folder):
    limit(tools, tool_timeout_s=0.8)
    hows = ["hang", "pause", "hang in C" if tools.name == "plain" else "wait"]
    hung, innocent, other = tools.run_all([acting(tools.name, how) for how in hows])
    limit(tools)
    assert results(hung) == results(other) == ["Error: the call took longer than 0.8 s."]
    assert hung.trace.ending == "done" and "tool_timeout_s" in hung.inexact and hung.trace.spans[1].is_error
    assert results(innocent) == [RESULT] and not innocent.inexact
    pid = int((folder / "child").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or not still_running([psutil.Process(pid)]), 20)


def test_an_episode_s_clock_runs_for_its_tools_and_stands_while_it_waits_for_the_model(tools):
    async def slow_model(request):
        await asyncio.sleep(0.8)
        return "Done."

    limit(tools, episode_timeout_s=0.5)
    hung, waiting = tools.run_all([acting(tools.name, "hang" if tools.name == "plain" else "wait"), slow_model])
    limit(tools)
    assert hung.trace.ending == "timeout" and "env.episode_timeout_s (0.5 s)" in hung.trace.detail and hung.inexact
    assert waiting.trace.ending == "done"


def test_a_blocked_loop_costs_only_the_episode_that_blocked_it(tools):
    limit(tools, episode_timeout_s=1)
    episodes = tools.run_all([acting(tools.name, how) for how in ("hang", "pause", "pause", "pause")])
    limit(tools)
    assert [each.trace.ending for each in episodes] == ["timeout", "done", "done", "done"]


def test_a_package_s_threads_and_own_types_work_in_every_process(tiny_model, tmp_path, monkeypatch):
    (package := tmp_path / "my_games").mkdir()
    (package / "client.py").write_text(
        "import concurrent.futures\nPOOL = concurrent.futures.ThreadPoolExecutor(1)\nPOOL.submit(int).result()"
    )
    (package / "game.py").write_text(
        "import enum\nfrom my_games.client import POOL\nRole = enum.Enum('Role', {'USER': 'user'}, type=str)\n"
        "class Game:\n  def reset(self): return [{'role': Role.USER, 'content': 'Hi'}]\n"
        "  def step(self, reply): return '', POOL.submit(len, reply).result(), True"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with scripted(tiny_model, "env.environment=my_games.game:Game", "env.episode_timeout_s=30") as each:
        assert [episode.environment_reward for episode in each.run_all([["Hello"]] * 3)] == [5] * 3


def test_episodes_outlive_their_processes_and_the_fork_server(tools):
    def kill_them_once(request):
        if len(tools.asked) == 1:
            server = psutil.Process(tools.engine._pool.forks._process.pid)
            for process in still_running([*server.children(), server]):
                os.kill(process.pid, signal.SIGKILL)
        return "Done." if "tool_response>{" in tools.tokenizer.decode(request.prompt_ids) else call(tools.name, how="")

    episode = tools.run(kill_them_once)
    assert (episode.trace.ending, results(episode), episode.inexact) == ("done", [RESULT], None)


@pytest.mark.extended
def test_an_episode_whose_process_and_fork_server_are_frozen_runs_again(tiny_model, folder):
    limits = "env.episode_timeout_s=3", "recovery.deadlines.heartbeat=2"
    with scripted(tiny_model, f"env.tools=[{folder}/tools.py:plain]", TURNS, *limits) as each:
        server = psutil.Process(each.engine._pool.forks._process.pid)
        frozen = [server, *server.children()]
        for process in frozen:
            process.suspend()
        episode = each.run(acting("plain", ""))
        assert (episode.trace.ending, results(episode), episode.inexact) == ("done", [RESULT], None)
        assert not still_running(frozen)


def test_an_environment_keeps_its_state_through_a_tool_s_timeout_or_else_the_episode_fails(tiny_model, folder):
    names = f"env.tools=[{folder}/tools.py:plain]", f"env.environment={folder}/tools.py:Counter"
    with scripted(tiny_model, *names, TURNS, "env.tool_timeout_s=0.3") as each:
        episode = each.run(["One.", call("plain", how="hang"), "Two."])
        assert (episode.environment_reward, episode.trace.ending) == (1 + 2, "done")
        assert each.run(["One.", call("plain", how="hang in C"), "Two."]).trace.ending == "timeout"


def test_a_broken_environment_is_named(tiny_model, tmp_path):
    source = "class Game:\n  def reset(self, level, step):\n    self.code = step\n    return level\n"
    (tmp_path / "game.py").write_text(source + "  def step(self, reply):\n    return eval(self.code)")
    cases = [
        ({"step": ""}, BadInput, "has no column 'level'"),
        ({"level": 2, "step": ""}, BadInput, "reset returned 2"),
        ({"level": None, "step": "'text'"}, RunFailed, "step returned 'text' on here"),
        ({"level": None, "step": "'', float('nan'), True"}, RunFailed, "a finite reward"),
        ({"level": None, "step": "1 / 0"}, RewardRaised, r"(?s)Game.step raised ZeroDivisionError on here.*line 6"),
    ]
    with scripted(tiny_model, f"env.environment={tmp_path}/game.py:Game") as each:
        for columns, error, message in cases:
            with pytest.raises(error, match=message):
                each.run(["Hello"], **columns)
