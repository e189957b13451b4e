"""Turns, tools and environments, with scripted replies in place of a model's."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from stepwell.configs.loader import load_recipe
from stepwell.environments.episodes import EnvironmentSpec, Episode
from stepwell.environments.prompts import Prompter
from stepwell.environments.rows import Row
from stepwell.errors import BadInput, RewardRaised, RunFailed
from stepwell.workers.rollout.conversation import Conversation, converse
from stepwell.workers.rollout.protocol import Reply
from tests.tiny import CHAT_TEMPLATE, EOS

CALCULATOR = Path(__file__).parents[3] / "examples/calculator/recipe.yaml"
ROW = Row(1, "Q", "A", {"level": 2})


def call(expression, name="calculate"):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"expression": {expression}}}}}</tool_call>'


def talk(model, texts, *overrides):
    recipe, tokenizer = load_recipe(CALCULATOR, overrides), AutoTokenizer.from_pretrained(model)
    env_spec, script, asked = EnvironmentSpec(recipe.env), iter(texts), []
    prompter = Prompter(model, recipe.policy.tokenizer, env_spec.toolbox.schemas)

    def generate(requests):
        asked.extend(requests)
        ids = [*tokenizer.encode(next(script), add_special_tokens=False), EOS]
        return [[Reply(ids, [-1.0] * len(ids), "stop")]]

    conversation = Conversation([1, 2], 5, Episode(env_spec, ROW, 0, "here"))
    converse([[conversation]], generate, prompter, recipe)
    return conversation, asked, prompter


@pytest.mark.parametrize("knows_tools", [False, True])
def test_a_tool_s_result_is_added_to_the_very_tokens_that_were_sampled(tiny_model, knows_tools):
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" * knows_tools + CHAT_TEMPLATE
    texts = [call('"6 * (3 + 4)"'), "It is 42."]
    conversation, asked, prompter = talk(tiny_model, texts, f"policy.tokenizer.chat_template={template}")
    result = "tool\n42" if knows_tools else "user\n<tool_response>42</tool_response>"
    whole = AutoTokenizer.from_pretrained(tiny_model).decode(conversation.ids)
    assert whole == f"{texts[0]}</s><turn>{result}</s><turn>assistant\n{texts[1]}</s>"
    assert asked[1].prompt_ids == [1, 2, *conversation.ids[: -len(texts[1]) - 1]] and asked[0].seeds != asked[1].seeds
    assert [logprob == -1 for logprob in conversation.logprobs] == conversation.is_generated
    assert conversation.replies == texts and prompter.render("Q", "Be brief.").count("Works out an arithmetic") == 1


def test_a_conversation_ends_at_its_last_turn_or_when_an_answer_does_not_fit(tiny_model):
    conversation, asked, _ = talk(tiny_model, [call('"1"')] * 9)
    assert (len(asked), conversation.finish_reason, conversation.is_generated[-1]) == (3, "stop", True)
    conversation, asked, _ = talk(tiny_model, [call('"1"')] * 9, "policy.max_total_sequence_length=99")
    assert (len(asked), conversation.finish_reason, all(conversation.is_generated)) == (1, "length", True)


@pytest.mark.parametrize(
    ("reply", "results"),
    [
        ("No call.", []),
        (call('"1+1"') + " and " + call('"1/4"'), ["2", "0.25"]),
        ('{"name": "calculate", "parameters": {"expression": "-2*3"}}', ["-6"]),
        (call('"1/0"'), ["Error: ZeroDivisionError"]),
        (call('"open(1)"'), ["Error: ValueError: only numbers"]),
        (call('"' + "*".join(["9" * 3000] * 2) + '"'), ["Error: ValueError: Exceeds the limit"]),
        (call("[1]"), ["Error: ValidationError"]),
        (call('"1"', "other"), ["Error: there is no such tool"]),
        ("<tool_call>{oops", ["Error: a call is JSON"]),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_each_call_gets_its_result_or_an_error_to_learn_from(reply, results):
    found = EnvironmentSpec(load_recipe(CALCULATOR).env).toolbox.answer(reply)
    assert len(found) == len(results) and all(map(str.startswith, found, results))


@pytest.mark.parametrize(
    ("reset", "step", "error", "message"),
    [
        ("levle): pass", "pass", BadInput, "has no column 'levle'"),
        ("level): return level", "pass", BadInput, "reset returned 2"),
        ("): pass", "return 'text'", RunFailed, "step returned 'text' on here"),
        ("): pass", "return '', float('nan'), True", RunFailed, "a finite reward"),
        ("): pass", "1 / 0", RewardRaised, r"(?s)Game.step raised ZeroDivisionError on here.*game.py\", line 3"),
    ],
)
def test_a_broken_environment_is_named(tmp_path, reset, step, error, message):
    (tmp_path / "game.py").write_text(f"class Game:\n  def reset(self, {reset}\n  def step(self, reply): {step}")
    env_spec = EnvironmentSpec(load_recipe("quickstart", [f"env.environment={tmp_path}/game.py:Game"]).env)
    with pytest.raises(error, match=message):
        Episode(env_spec, ROW, 0, "here").step("Hello")
