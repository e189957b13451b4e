"""What counts as reasoning, text or a call."""

import random
import re

import pytest

from stepwell.environments.tool_calls.formats import FORMATS, JSON
from stepwell.environments.tool_calls.parser import MAX_DEPTH, ReplyParser
from stepwell.environments.tool_calls.reply import ToolCall
from tests.environments.tool_calls.models import QUESTION, WEATHER, calling, results
from tests.tiny import CHAT_TEMPLATE

CALL = '<tool_call>{"name": "weather", "arguments": {"days": 1}}</tool_call>'
ONE_DAY = ToolCall("weather", {"days": 1})
MALFORMED = ToolCall("malformed_call", {}, 'Error: a call is JSON, such as {"name": "...", "arguments": {...}}.')


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (f"{CALL} and {CALL}", [ONE_DAY] * 2),
        (CALL.removesuffix("</tool_call>"), [ONE_DAY]),
        (' {"name": "weather", "parameters": {"days": 1}}', [ONE_DAY]),
        ('{"name": "weather", "arguments": "{\\"days\\": 1}"}', [ONE_DAY]),
        ('{"name": "weather"}', [ToolCall("weather", {})]),
        ('{"name": "Ada", "age": 36}', []),
        ('{"name": oops', [MALFORMED]),
        (f"<tool_call>{{oops</tool_call>{CALL}<tool_call>[]", [MALFORMED, ONE_DAY, MALFORMED]),
        (CALL.replace("1", "NaN"), [MALFORMED]),
        (CALL.replace("1", '"\\ud800"'), [MALFORMED]),
        (CALL.replace("1", "[" * MAX_DEPTH + "]" * MAX_DEPTH), [MALFORMED]),
        (CALL.replace("1", "[" * 20_000), [MALFORMED]),
        (CALL.replace("1", '"<think>"'), [ToolCall("weather", {"days": "<think>"})]),
    ],
    ids=range(13),
)
def test_calls_in_json(model, reply, calls):
    assert model(CHAT_TEMPLATE).parse(reply + "</s>").calls == calls


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "gemma4", "mistral_medium_3_5", "llama3_1"])
def test_json_is_accepted_from_a_model_with_another_format(model, name):
    assert model(name).parse(CALL).calls == [ONE_DAY]
    assert model(name).parse('{"name": "weather", "arguments": {"days": 1}}').calls == [ONE_DAY]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("name", "opens", "closes", "call"),
    [
        ("qwen3", "<think>", "</think>", CALL),
        ("qwen3_6", "", "</think>", "<tool_call><function=weather></function></tool_call>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]", "[TOOL_CALLS]weather[ARGS]{}"),
        ("gemma4", "<|channel>thought\n", "<channel|>", "<|tool_call>call:weather{}<tool_call|>"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant to=functions.weather<|message|>{}"),
    ],
    ids=range(5),
)
def test_text_inside_reasoning_is_never_a_call(model, name, special, opens, closes, call):
    model = model(name, special)
    for history in ([QUESTION], [QUESTION, calling({}), *results("<think>")]):
        for ending in ("", closes):
            parsed = model.parse(f"{opens}Maybe {call}{ending}", history)
            assert (parsed.calls, parsed.content) == ([], "") and parsed.reasoning.startswith("Maybe")
        assert [each.name for each in model.parse(f"{opens}{call}{closes}{call}", history).calls] == ["weather"]


def test_reasoning_that_a_long_prefill_opened_is_reasoning(model):
    started = [QUESTION, {"role": "assistant", "content": "<think>" + "Hm. " * 500 + "So"}]
    assert model("qwen3").parse(CALL, started).calls == []
    assert model("qwen3").parse(f"</think>{CALL}", started).calls == [ONE_DAY]


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss", CHAT_TEMPLATE], ids=range(4))
def test_plain_text_is_what_decode_gives(model, name):
    model = model(name)
    for text in (" Two\n lines <pad>\n</s>", "", "</s>", "A stray </think> tag"):
        parsed = model.parse(text)
        assert (parsed.content, parsed.reasoning, parsed.calls) == (model.prompter.decode(model.encode(text)), "", [])


def test_without_tools_there_is_reasoning_but_no_call(model):
    model = model("qwen3")
    parsed = model.prompter.with_tools([]).parse(model.encode(f"<think>Hm.</think>{CALL}"), [])
    assert (parsed.reasoning, parsed.content, parsed.calls) == ("Hm.", CALL, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "  indented\n\n", "  indented\n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "null", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/$defs/Cycle"}, "7", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "[True, None, {'k': 'v'}]", [True, None, {"k": "v"}]),
        ({}, '{"a": 1}', {"a": 1}),
        (True, "word", "word"),
    ],
)
def test_a_parameter_in_xml_has_its_schema_s_type(model, schema, text, value):
    model, definitions = model("qwen3_coder"), {"Code": {"type": "string"}, "Cycle": {"$ref": "#/$defs/Cycle"}}
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"x": schema}, "$defs": definitions}}
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    parsed = model.prompter.with_tools([{"type": "function", "function": tool}]).parse(model.encode(reply), [])
    assert parsed.calls == [ToolCall("f", {"x": value})]


def test_ids_come_from_the_seed_and_the_position(model):
    parsed = model(CHAT_TEMPLATE).parse(f"Asking. {CALL}<tool_call>oops</tool_call>{CALL}")
    every, valid = parsed.message(1, with_malformed=True)["tool_calls"], parsed.message(1)["tool_calls"]
    ids = [call["id"] for call in every + parsed.message(2)["tool_calls"]]
    assert valid == every[::2] and len(set(ids)) == 5 and all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in ids)
    assert parsed.message(1)["content"] == "Asking.\n<tool_call>oops</tool_call>"


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_no_text_makes_the_parser_raise(format):
    parser, rng = ReplyParser([format, JSON], {"NAME": WEATHER["parameters"]}), random.Random(0)
    pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", format.example, re.DOTALL)
    errors = set()
    for _ in range(300):
        mutated = [rng.choice([*pieces, "", "<think>", "\\", "1"]) if rng.random() < 0.1 else each for each in pieces]
        parsed = parser.parse("".join(mutated))
        errors.update(call.error for call in (parsed.calls if parsed else []))
    assert errors == {None, format.error}
