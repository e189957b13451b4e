"""The formats in which models write tool calls. Markers are regular expressions."""

# ruff: noqa: RUF001 - DeepSeek's markers have full-width bars

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from stepwell.environments.tool_calls import readers
from stepwell.environments.tool_calls.readers import NAME, Calls, Reader, Schemas, each, named_json, tagged

NEVER = "(?!)"
_END_OF_JSON = r'"(?:\s*[}\]]|,\s*"id":\s*"[^"]*")*'
_KEY = r"(?P<key>[^<>\n\"]{1,256}+)"
_HEADER = r"(?:\A|<\|start\|>assistant)"  # the prompt ends inside the first message's header
_CHANNEL = r"<\|channel\|>[a-z]{1,16}+"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _objects(calls: Calls) -> list[dict[str, Any]]:
    return [{"name": name, "arguments": arguments} for name, arguments in calls]


def _write_json(calls: Calls) -> str:
    return "\n".join(f"<tool_call>{_dumps(call)}</tool_call>" for call in _objects(calls))


def _write_phi(calls: Calls) -> str:
    return f"<|tool_call|>{_dumps(_objects(calls))}<|/tool_call|>"


def _write_lfm(calls: Calls) -> str:
    written = (f"{name}({', '.join(f'{k}={_dumps(v)}' for k, v in arguments.items())})" for name, arguments in calls)
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


@dataclass(frozen=True)
class Format:
    name: str
    opens: str
    closes: str
    """The end of the reply closes a call too."""
    read: Reader
    example: str
    """Shown to a model that wrote a malformed call. Special tokens in it are kept for parsing."""
    markers: str = ""
    """Further special tokens to keep for parsing."""
    reasoning: tuple[str, str] = (NEVER, NEVER)
    """What opens and closes reasoning, besides the tags that all formats share."""
    framing: str = NEVER
    """What stands between a reply's parts and belongs to none."""
    tail: str | None = None
    """Where `closes` is no marker: the end of a rendered call, from the end of its last value."""
    end_tokens: tuple[str, ...] = ()
    """Tokens with which the model may end a call, besides the one that its template writes."""
    signatures: tuple[str, ...] = ()
    """Tokens that identify the format where the template renders no calls."""
    write: Callable[[Calls], str] | None = None
    """Writes calls into a message's content, where the template renders none."""

    @property
    def error(self) -> str:
        if self.name in ("json", "llama"):
            return 'Error: a call is JSON, such as {"name": "...", "arguments": {...}}.'
        return f"Error: a call is written like this:\n{self.example}"


JSON = Format(
    "json",
    "<tool_call>",
    "</tool_call>",
    readers.read_json,
    '<tool_call>{"name": "NAME", "arguments": {"KEY": "VALUE"}}</tool_call>',
    write=_write_json,
)
FORMATS = (
    JSON,
    Format(
        "llama",
        r'\A\s*+(?:<\|python_tag\|>\s*+)?(?=\{\s*+"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"parameters")',
        r"<\|eom_id\|>",
        readers.read_json,
        '{"name": "NAME", "parameters": {"KEY": "VALUE"}}',
        tail=_END_OF_JSON,
        end_tokens=("<|eom_id|>",),
    ),
    Format(
        "qwen-xml",
        "<tool_call>",
        "</tool_call>",
        each(
            "</function>",
            tagged(
                rf"<function=(?P<name>{NAME})>(?P<rest>.*)", rf"<parameter={_KEY}>\n?+(?P<value>.*?)\n?</parameter>"
            ),
        ),
        "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>",
    ),
    Format(
        "glm",
        "<tool_call>",
        "</tool_call>",
        tagged(
            rf"(?P<name>{NAME})(?P<rest>.*)", rf"<arg_key>{_KEY}</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>"
        ),
        "<tool_call>NAME\n<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
    ),
    Format(
        "mistral",
        r"\[TOOL_CALLS\]",
        r"(?=\[TOOL_CALLS\])",
        readers.read_mistral,
        '[TOOL_CALLS]NAME[ARGS]{"KEY": "VALUE"}',
        markers="[CALL_ID]",
        tail=_END_OF_JSON,
    ),
    Format(
        "harmony",
        rf"{_HEADER}(?:{_CHANNEL})? ?to=",
        r"(?=<\|(?:call|end|return)\|>)",
        named_json(rf"(?:functions\.)?(?P<name>{NAME})[^{{]{{0,64}}?<\|message\|>(?P<rest>.*)"),
        '<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"KEY": "VALUE"}<|call|>',
        markers="<|start|><|end|><|return|>",
        reasoning=(rf"{_HEADER}?<\|channel\|>analysis<\|message\|>", r"<\|end\|>"),
        framing=rf"{_HEADER}?{_CHANNEL}(?: ?<\|constrain\|>\w{{1,16}})?<\|message\|>|<\|(?:call|end|return)\|>",
    ),
    Format(
        "gemma",
        r"<\|tool_call>",
        r"<tool_call\|>",
        readers.read_gemma,
        '<|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>}<tool_call|>',
        end_tokens=("<|tool_response>",),
    ),
    Format(
        "olmo",
        "<function_calls>",
        "</function_calls>",
        readers.read_python,
        '<function_calls>NAME(KEY="VALUE")</function_calls>',
    ),
    Format(
        "lfm",
        r"<\|tool_call_start\|>",
        r"<\|tool_call_end\|>",
        readers.read_python,
        '<|tool_call_start|>[NAME(KEY="VALUE")]<|tool_call_end|>',
        signatures=("<|tool_call_start|>", "<|tool_list_start|>"),
        write=_write_lfm,
    ),
    Format(
        "phi",
        r"<\|tool_call\|>|\bfunctools(?=\[)",
        r"<\|/tool_call\|>",
        readers.read_json,
        '<|tool_call|>[{"name": "NAME", "arguments": {"KEY": "VALUE"}}]<|/tool_call|>',
        signatures=("<|/tool|>",),
        write=_write_phi,
    ),
    Format(
        "deepseek",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        each(
            "<｜tool▁call▁end｜>",
            named_json(  # V3 and R1 write the first of each pair, and V3.1 the second
                rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?!\{{))?(?P<name>{NAME})(?:\n```json|<｜tool▁sep｜>)"
                r"(?P<rest>.*?)(?:```)?"
            ),
        ),
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{"KEY": "VALUE"}<｜tool▁call▁end｜>'
        "<｜tool▁calls▁end｜>",
        signatures=("<｜tool▁calls▁begin｜>",),
    ),
    Format(
        "deepseek-dsml",
        "<｜DSML｜ calls>",
        "</｜DSML｜ calls>",
        each(
            "</｜DSML｜ invoke>",
            tagged(
                rf'<｜DSML｜ invoke name="(?P<name>{NAME})">(?P<rest>.*)',
                rf'<｜DSML｜ parameter name="{_KEY}" string="(?:true|false)">(?P<value>.*?)</｜DSML｜ parameter>',
            ),
        ),
        '<｜DSML｜ calls>\n<｜DSML｜ invoke name="NAME">\n<｜DSML｜ parameter name="KEY" string="true">VALUE'
        "</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>",
    ),
)


def from_response_template(template: Any, example: str) -> Format | None:
    """The format that a tokenizer's `response_template` describes, if that has a field for calls."""
    fields = template.get("fields", {}) if isinstance(template, dict) else {}
    if not (calls := fields.get("tool_calls")) or (opens := _marker(calls, "open")) == NEVER:
        return None
    reasoning = fields.get("reasoning_content") or fields.get("thinking") or fields.get("reasoning", {})
    content = fields.get("content", {})

    def read(body: str, schemas: Schemas) -> Calls:
        tools: list[Any] = [{"name": name, "parameters": parameters} for name, parameters in schemas.items()]
        alone = {"start_anchor": "\0", "fields": {"tool_calls": calls}}
        found = parse_response(body, alone, prefix="", tools=tools)["tool_calls"]
        groups = found if isinstance(found, list) else [found]
        flat = [call for group in groups for call in (group if isinstance(group, list) else [group])]
        return [readers.as_call(call.get("function", call)) for call in flat]

    return Format(
        "response_template",
        f"(?={opens})",  # the opener may hold the name, so it stays in what is read
        _marker(calls, "close"),
        read,
        example,
        markers=_dumps(fields).replace("\\", ""),
        reasoning=(_marker(reasoning, "open"), _marker(reasoning, "close")),
        framing=f"{_marker(content, 'open')}|{_marker(content, 'close')}",
    )


def _marker(field: dict[str, Any], side: str) -> str:
    literals = field.get(side, [])
    escaped = "|".join(map(re.escape, [literals] if isinstance(literals, str) else literals))
    return str(field.get(f"{side}_pattern") or escaped or NEVER)
