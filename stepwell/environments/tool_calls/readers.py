"""Reads the text between a format's opening and closing markers. A reader raises if that text is malformed.

Every pattern here is bounded or possessive, so that reading takes linear time on whatever a model writes.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from transformers.utils.chat_parsing import parse_response

Calls = list[tuple[str, dict[str, Any]]]
Schemas = Mapping[str, Any]
"""The JSON schema of each tool's parameters, by the tool's name."""
Reader = Callable[[str, Schemas], Calls]

NAME = r"[^\s<>\[\]{}\"]{1,256}+"
_GEMMA_QUOTE = '<|"|>'
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""", re.DOTALL)
_MAX_REFERENCES = 64


def read_json(body: str, schemas: Schemas) -> Calls:
    """One object with a name and arguments, or a list of them."""
    found = json.loads(body)
    return [as_call(call) for call in (found if isinstance(found, list) else [found])]


def as_call(call: Any) -> tuple[str, dict[str, Any]]:
    arguments: Any = next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})
    return str(call["name"]), dict(json.loads(arguments) if isinstance(arguments, str) else arguments)


def named_json(pattern: str) -> Reader:
    """`pattern` has the groups `name` and `rest`, the latter being the arguments in JSON."""

    def read(body: str, schemas: Schemas) -> Calls:
        name, rest = _split(pattern, body)
        return [as_call({"name": name, "arguments": rest.strip() or "{}"})]

    return read


def tagged(pattern: str, parameter: str) -> Reader:
    """`pattern` has the groups `name` and `rest`. The rest is a series of `parameter`, with `key` and `value`."""

    def read(body: str, schemas: Schemas) -> Calls:
        name, rest = _split(pattern, body)
        # transformers skips what is no parameter, and searches to the end once for each that is left open.
        if not re.fullmatch(rf"(?:\s*+(?>{parameter}))*+\s*+", rest, re.DOTALL):
            raise ValueError("not a series of parameters")
        root = schemas.get(name)
        declared = root.get("properties") if isinstance(root, dict) else None
        properties = declared if isinstance(declared, dict) else {}
        texts = _parse_content(rest, "xml-inline", tag_pattern=parameter) or {}
        return [(name, {key: _typed(text, _types(properties.get(key), root)) for key, text in texts.items()})]

    return read


def each(closer: str, reader: Reader) -> Reader:
    """For a block of several calls, each of which ends with `closer`."""

    def read(body: str, schemas: Schemas) -> Calls:
        *parts, rest = body.split(closer)
        if rest.strip():
            raise ValueError("a call is not closed")
        return [call for part in parts for call in reader(part, schemas)]

    return read


def read_mistral(body: str, schemas: Schemas) -> Calls:
    if body.lstrip().startswith("["):  # before tokenizer version 11
        return read_json(body, schemas)
    return named_json(rf"(?P<name>{NAME})(?:\[CALL_ID\]\w*+)?(?:\[ARGS\])?(?P<rest>.*)")(body, schemas)


def read_python(body: str, schemas: Schemas) -> Calls:
    """Calls with keyword arguments, in a list or one a line. Nothing is evaluated."""
    # Some templates write line breaks in strings as they are, so their models do too.
    text = _QUOTED.sub(lambda quoted: quoted[0].replace("\n", r"\n").replace("\r", r"\r"), body.strip())
    if not text.startswith("["):
        text = "[" + re.sub(r"\)[ \t\r]*+\n", "),", text) + "]"
    return [as_call(call) for call in _parse_content(text, "python-call-list") or []]


def read_gemma(body: str, schemas: Schemas) -> Calls:
    # transformers' dialect of JSON takes quadratic time in the number of strings, and refuses the template's `None`.
    name, rest = _split(rf"call:(?P<name>{NAME})(?P<rest>.*)", body)
    parts = rest.split(_GEMMA_QUOTE)
    for i, part in enumerate(parts):
        if i % 2:
            parts[i] = json.dumps(part)
        else:
            keyed = re.sub(r'(?<=[{,])\s*+([^\s{}\[\],:"]++)\s*+:', r'"\1":', part)
            parts[i] = re.sub(r"\bNone\b(?=[,\]}])", "null", keyed)
    return [as_call({"name": name, "arguments": "".join(parts)})]


def _split(pattern: str, body: str) -> tuple[str, str]:
    if not (found := re.fullmatch(pattern, body.strip(), re.DOTALL)):
        raise ValueError("no name")
    return found["name"], found["rest"]


def _parse_content(text: str, parser: str, **arguments: str) -> Any:
    template = {"start_anchor": "\0", "fields": {"value": {"content": parser, "content_args": arguments}}}
    return parse_response(text, template, prefix="").get("value")


def _types(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema allows. Unlike transformers, this follows `$ref`, which pydantic writes."""
    types, pending = set[str](), [schema]
    for _ in range(_MAX_REFERENCES):  # references may form a cycle
        if not pending:
            break
        with suppress(AttributeError, KeyError, TypeError):  # an agent's schema can be anything
            node = pending.pop()
            named = node.get("type", [])
            types.update([named] if isinstance(named, str) else named, ["null"] * bool(node.get("nullable")))
            types.update("string" for value in node.get("enum", [node.get("const")]) if isinstance(value, str))
            pending += [*node.get("anyOf", []), *node.get("oneOf", []), *node.get("allOf", [])]
            if "$ref" in node:
                pending.append(reduce(getitem, node["$ref"].split("/")[1:], root))
    return types


def _typed(text: str, types: set[str]) -> Any:
    """Text that is not of the schema's type stays text, for the tool to refuse with its own message."""
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    with suppress(ValueError):
        return json.loads(text)
    if types:  # templates write `True`, `None` and some lists as Python does
        with suppress(ValueError):
            return _parse_content(f"[f(value={text})]", "python-call-list")[0]["arguments"]["value"]
    return text
