"""Cuts a reply into reasoning, text and calls.

transformers' own scanner gives up a whole reply at its first malformed call, and searches to the end of the text at
every marker. So the reply is cut here, in one pass, and each call is read by itself.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from stepwell.environments.tool_calls.formats import JSON, Format
from stepwell.environments.tool_calls.readers import Calls, Reader, Schemas, read_json
from stepwell.environments.tool_calls.reply import MALFORMED_NAME, ParsedReply, ToolCall

MAX_DEPTH = 64
"""How deeply a call's arguments may nest. Templates and serialisers recurse."""
REASONING = (
    (r"<(?:\w{1,16}:)?think>", r"</(?:\w{1,16}:)?think>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    (r"<\|channel>(?:thought)?", r"<channel\|>"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
)
_BARE_JSON = re.compile(r'\s*+(?:<\|python_tag\|>)?(\{\s*+"(?:name|type)".*)', re.DOTALL)


class ReplyParser:
    def __init__(self, formats: Sequence[Format], schemas: Schemas) -> None:
        """The first format is the one that the model is asked for. Without `schemas`, no calls are looked for."""
        self._format, self._schemas = formats[0], schemas
        self._reasoning = [_compile(*pair) for pair in (*REASONING, self._format.reasoning)]
        self._calls = [(*_compile(each.opens, each.closes), each.read) for each in formats if schemas]
        self._framing = re.compile(self._format.framing, re.DOTALL)

    def parse(self, text: str, prefill: str = "") -> ParsedReply | None:
        """`prefill` is what the prompt holds of the reply. None if the reply is plain text."""
        texts, thoughts, calls = list[str](), list[str](), list[ToolCall]()
        position = 0
        for opens, closes in self._reasoning:
            if (opened := [*opens.finditer(prefill)]) and not closes.search(prefill, opened[-1].end()):
                end, position = _span(closes.search(text), text)
                thoughts.append(text[:end])
                break
        for start, body, end, read in self._regions(text, position):
            texts.append(text[position:start])
            if read:
                calls += self._read(read, body, text[start:end])
            else:
                thoughts.append(body)
            position = end
        content = self._framing.sub("", "".join([*texts, text[position:]]))
        if self._schemas and not calls and (calls := self._read_bare(content)):
            content = ""
        if not thoughts and not calls and content == text:
            return None
        return ParsedReply(content.strip(), "\n".join(filter(None, map(str.strip, thoughts))), calls)

    def _regions(self, text: str, position: int) -> Iterator[tuple[int, str, int, Reader | None]]:
        """Each region's start, body and end, and its reader if it is a call."""
        kinds: list[tuple[re.Pattern[str], re.Pattern[str], Reader | None]]
        kinds = [*((opens, closes, None) for opens, closes in self._reasoning), *self._calls]
        # Each opener's next match is kept until it has been passed, so no text is searched twice for it.
        upcoming = [opens.search(text, position) for opens, _, _ in kinds]
        while position < len(text) and any(upcoming):
            start, kind, body_start = min((match.start(), i, match.end()) for i, match in enumerate(upcoming) if match)
            _, closes, read = kinds[kind]
            body_end, position = _span(closes.search(text, max(body_start, start + 1)), text)
            yield start, text[body_start:body_end], position, read
            upcoming = [
                match.re.search(text, position) if match and match.start() < position else match for match in upcoming
            ]

    def _read(self, read: Reader, body: str, written: str) -> list[ToolCall]:
        found = self._try(read, body) or (self._try(read_json, body) if written.startswith(JSON.opens) else [])
        malformed = ToolCall(MALFORMED_NAME, {}, self._format.error, written)
        return [ToolCall(name, arguments) for name, arguments in found] or [malformed]

    def _read_bare(self, content: str) -> list[ToolCall]:
        """A whole reply of JSON is a call, unless it is an answer that happens to have a name."""
        if not (bare := _BARE_JSON.match(content)):
            return []
        if found := self._try(read_json, bare[1]):
            is_call = found[0][0] in self._schemas or json.loads(bare[1]).keys() & {"arguments", "parameters"}
            return [ToolCall(*found[0])] if is_call else []
        is_attempt = self._format.error == JSON.error and bare[1].startswith('{"name"')
        return [ToolCall(MALFORMED_NAME, {}, JSON.error, content)] if is_attempt else []

    def _try(self, read: Reader, body: str) -> Calls:
        try:
            calls = read(body, self._schemas)
            json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # no client takes NaN or a lone surrogate
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return []
        return [] if any(_is_too_deep(arguments) for _, arguments in calls) else calls


def _compile(opens: str, closes: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    return re.compile(opens, re.DOTALL), re.compile(closes, re.DOTALL)


def _span(closer: re.Match[str] | None, text: str) -> tuple[int, int]:
    return closer.span() if closer else (len(text), len(text))


def _is_too_deep(arguments: dict[str, Any]) -> bool:
    level: list[Any] = [arguments]
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
