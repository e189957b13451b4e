"""Episodes that an agent drives through the endpoint, with the real clients."""

import json
import sys

import psutil
import pytest

from stepwell.errors import RunFailed
from tests.project import still_running, wait_until
from tests.tiny import EOS
from tests.workers.rollout.scripted import scripted

AGENTS = """\
import asyncio, random

import anthropic, openai


def user(text):
    return {"role": "user", "content": text}


async def run(kind, base_url, api_key, model, messages, seed):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(history, **more):
            await asyncio.sleep(random.random() / 50)
            reply = await client.chat.completions.create(model=model, messages=history, **more)
            return [*history, reply.choices[0].message.model_dump()]

        if kind in ("turns", "goes on"):
            for _ in range(3 if kind == "turns" else 99):
                messages = [*await ask(messages), user("Go on.")]
        elif kind == "forks":
            first = await ask(messages)
            await asyncio.gather(ask([*first, user("Left")]), ask([*first, user("Right")]), ask([user("Sub-agent")]))
            await ask([*messages, {"role": "assistant", "content": "A summary."}, user("So?")])
            return 0.5
        elif kind == "retries":
            retry = {"extra_headers": {"x-stainless-retry-count": "1"}}
            return repr([(await ask(messages, **more))[-1]["content"] for more in ({}, retry, {})])
        elif kind == "stops":
            await ask([*await ask(messages, stop="b", max_tokens=9), user("Go on.")])
        elif kind == "loops":
            while True:
                await ask(messages)
        elif kind == "long":
            await ask(messages)
            await ask([user("word " * 10**5)])
        elif kind == "anthropic":
            other = anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key)
            ask = {"model": model, "max_tokens": 99, "tools": [{"name": "add", "input_schema": {"type": "object"}}]}
            blocks = (await other.messages.create(messages=messages, **ask)).content
            result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "5"}
            messages += [{"role": "assistant", "content": blocks}, user([result])]
            await other.messages.create(messages=messages, **ask)
        elif kind == "sdk":
            import agents

            @agents.function_tool
            def add(a: int, b: int) -> int:
                return a + b

            agent = agents.Agent("Adder", tools=[add], model=agents.OpenAIResponsesModel(model, client))
            return (await agents.Runner.run(agent, messages)).final_output
        else:
            return eval(kind)
"""

PROGRAM = """\
import json, os, sys, time, urllib.request

row = json.load(sys.stdin)
body = json.dumps({"model": "any", "messages": row["messages"]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
reply = json.load(urllib.request.urlopen(request))
print(reply["choices"][0]["message"]["content"])
exec(row["then"])
"""

CALL = '<tool_call>{"name":"add",   "arguments": {"b": 3, "a": 2}}</tool_call>'


@pytest.fixture(scope="module")
def agent(tiny_model, tmp_path_factory):
    (file := tmp_path_factory.mktemp("agent") / "agent.py").write_text(AGENTS)
    with scripted(tiny_model, f"env.agent={file}:run", "grpo.max_rollout_turns=6") as each:
        yield each


def by_seed(request):
    return f"Reply {request.seed % 10**6}."


def trained(row):
    return [token for token, is_trained in zip(row.ids, row.is_generated, strict=True) if is_trained]


def test_a_conversation_is_one_row_of_the_ids_that_were_sampled(agent):
    # No text gives these ids: the client sees no pad token, and no outer white space.
    sampled = [*agent.encode(" Hi")[:-1], agent.tokenizer.pad_token_id, *agent.encode("! ")]
    (row,) = (episode := agent.run(lambda _: sampled, kind="turns")).rows
    assert trained(row) == sampled * 3 and agent.asked[-1].prompt_ids + sampled == row.prompt_ids + row.ids
    assert episode.completion.strip() == "Hi!" and episode.environment_reward is None


def test_forks_give_several_rows_that_train_each_reply_once_whatever_their_timing(agent):
    episode = agent.run(by_seed, kind="forks")
    replies = sorted(by_seed(request) for request in agent.asked)
    texts = [agent.tokenizer.decode(trained(row)) for row in episode.rows]
    assert len(set(replies)) == 5 and sorted("".join(texts).split("</s>")[:-1]) == replies
    assert sorted(text.count("</s>") for text in texts) == [1, 1, 1, 2] and episode.environment_reward == 0.5
    sequences = [row.prompt_ids + row.ids for row in episode.rows]
    for request in agent.asked:  # each reply is trained on after the very context that it was sampled in
        whole = [*request.prompt_ids, *agent.encode(by_seed(request))]
        assert any(sequence[: len(whole)] == whole for sequence in sequences)
    assert all(agent.run(by_seed, kind="forks").rows == episode.rows for _ in range(4))


def test_a_retry_gets_the_stored_reply_and_a_repeated_question_a_new_one(agent):
    first, retried, again = eval((episode := agent.run(by_seed, kind="retries")).completion)
    assert first == retried != again and len(agent.asked) == len(episode.rows) == 2


def test_a_client_sets_max_tokens_and_stop(agent):
    (row,) = agent.run(lambda request: agent.encode("a b")[:-1], kind="stops").rows
    assert (agent.asked[0].max_new_tokens, agent.asked[0].stop_strings, agent.asked[1].stop_strings) == (9, ("b",), ())
    assert agent.tokenizer.decode(row.ids).startswith("a b</s><turn>user") and trained(row).count(EOS) == 0


@pytest.mark.parametrize("kind", ["anthropic", "sdk"])
def test_a_tool_call_that_the_client_writes_anew_still_continues_the_row(agent, kind):
    (row,) = (episode := agent.run([CALL, "It is 5."], kind=kind)).rows
    assert agent.tokenizer.decode(trained(row)) == f"{CALL}</s>It is 5.</s>" and episode.completion == "It is 5."
    assert "<tool_response>5</tool_response>" in agent.tokenizer.decode(row.ids)


@pytest.mark.parametrize(
    ("kind", "ending", "rows", "detail"),
    [
        ("loops", "max_turns", 6, "more than grpo.max_rollout_turns (6) times"),
        ("goes on", "max_turns", 1, "more than grpo.max_rollout_turns (6) times"),
        ("long", "length", 1, "policy.max_total_sequence_length (2000)"),
        ("1 / 0", "error", 0, "the agent raised ZeroDivisionError on here, line 1"),
    ],
)
def test_an_episode_says_why_it_ended(agent, kind, ending, rows, detail):
    trace = (episode := agent.run(by_seed, kind=kind)).trace
    assert (trace.ending, trace.rows) == (ending, rows) and detail in trace.detail
    assert bool(episode.inexact) == (kind == "loops")  # whose calls might have been parallel


@pytest.mark.parametrize("value", ["float('nan')", "{'reward': 1}"])
def test_an_agent_returns_a_finite_number_or_text(agent, value):
    with pytest.raises(RunFailed, match="must return a finite number"):
        agent.run(by_seed, kind=value)


def test_a_program_gets_the_row_and_may_print_its_reward(tiny_model, tmp_path):
    (tmp_path / "agent.py").write_text(PROGRAM)
    with scripted(tiny_model, f"env.agent_command={json.dumps([sys.executable, f'{tmp_path}/agent.py'])}") as each:
        episode = each.run(["Hello."], then="print(len(row['answer']) / 4)")
        assert (episode.environment_reward, episode.completion, len(episode.rows)) == (0.25, "Hello.", 1)
        assert each.run(["Hello."], then="").environment_reward is None
        for then, ending, detail in [
            ("sys.exit('No luck')", "error", "exit status 1 on here, line 1\nNo luck"),
            ("while True: print('x' * 2**20)", "error", "printed more than"),
            ("os.kill(os.getppid(), 9); time.sleep(600)", "crash", "died"),
            ("os.kill(os.getpid(), 9)", "crash", "Killed"),
        ]:
            trace = each.run(["Hello."], then=then).trace
            assert trace.ending == ending and detail in trace.detail
        programs = [
            each for each in psutil.process_iter(["cmdline"]) if f"{tmp_path}/agent.py" in (each.info["cmdline"] or ())
        ]
        wait_until(lambda: not still_running(programs), 20)
