"""Finds out what a chat template does with tools, by having it render samples."""

import json
import os
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal

from stepwell.environments.chat_template import ChatTemplate, before_reasoning
from stepwell.environments.messages import Messages
from stepwell.environments.tool_calls.formats import FORMATS, JSON, Format, from_response_template
from stepwell.environments.tool_calls.parser import ReplyParser
from stepwell.environments.tool_calls.reply import ToolCall

MARK = "mark5e0c71d9"
"""Stands for a reply's last words. It is unchanged by any template's quoting, and no real text holds it."""
SAMPLE_CALL = ToolCall("sample_tool", {"count": 2, "digits": "123", "text": MARK})
_PROPERTIES = {"count": "integer", "digits": "string", "text": "string"}
SAMPLE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": SAMPLE_CALL.name,
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": kind, "description": name} for name, kind in _PROPERTIES.items()},
            "required": list(_PROPERTIES),
        },
    },
}
_QUESTION = {"role": "user", "content": "(the question)"}
_TEXT_REPLY = {"role": "assistant", "content": MARK}
_REASONING_TAGS = (
    ("<|channel>thought\n", "\n<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_RESULT, _NOTE = "(the result)", "(the note)"
TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class ToolSupport:
    """Each property renders its samples when it is first read, so a run without tools renders none."""

    def __init__(self, template: ChatTemplate, tokenizer: Any, end_tokens: Collection[str]) -> None:
        self._template = template.with_tools([SAMPLE_TOOL])
        self._tokenizer, self._end_tokens = tokenizer, end_tokens

    @cached_property
    def tools_via(self) -> Literal["argument", "system_key", "instructions"]:
        """How tools reach the prompt: as `tools`, as that key of the system message (Phi-4-mini), or as its text."""
        if SAMPLE_CALL.name in self._render([_QUESTION]):
            return "argument"
        system = {"role": "system", "content": "", "tools": json.dumps([SAMPLE_TOOL])}
        return "system_key" if SAMPLE_CALL.name in self._render([system, _QUESTION]) else "instructions"

    @cached_property
    def arguments_as(self) -> Literal["dict", "json"] | None:
        """The form in which the template renders a call's arguments. None if calls must be written into the content."""
        if self.tools_via == "instructions":
            return None
        if MARK in self._render(_exchange(SAMPLE_CALL.arguments)):
            return "dict"
        return "json" if MARK in self._render(_exchange(json.dumps(SAMPLE_CALL.arguments))) else None

    @cached_property
    def formats(self) -> list[Format]:
        """The format that the model is asked for, then the others that are accepted."""
        if self.arguments_as:
            return [self._rendered_format or JSON, JSON]
        known = str(self._tokenizer.chat_template) + "".join(self._tokenizer.get_added_vocab())
        signed = [each for each in FORMATS if any(signature in known for signature in each.signatures)]
        asked = [each for each in signed if each.write and self.tools_via != "instructions"]
        return [*asked, JSON, *signed]

    @cached_property
    def call_end(self) -> str:
        """The tag with which the template follows a reply's last call, or else nothing."""
        after = self.after_calls(self._sample) if self.arguments_as else self._dialogue.partition(MARK)[2]
        return tag[0] if (tag := re.match(TAG, (after or "").lstrip())) else ""

    @cached_property
    def reply_starts(self) -> list[str]:
        """What ends a prompt before a reply's own text, without whitespace: after a question, and after a result."""
        question = self._render([_QUESTION]).partition(_QUESTION["content"])[2]
        ends = ("".join(before_reasoning(text).split()) for text in (question, self._sample.partition(_RESULT)[2]))
        return [end[tags[-1].start() :] if (tags := [*re.finditer(TAG, end)]) else end for end in ends if end]

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._render(_exchange(self._arguments, calls=2)).count(MARK) == 2

    @cached_property
    def takes_text(self) -> bool:
        """Whether a message with calls may have text. In Mistral's older templates it may not."""
        return bool(self._render(_exchange(self._arguments, content="Text.")))

    @cached_property
    def takes_text_with_reasoning(self) -> bool:
        """Whether a message with calls may have both. gpt-oss's may not."""
        return bool(self._render(_exchange(self._arguments, content="Text.", reasoning_content="Reasoning.")))

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """What stands before and after reasoning, for a template that does not write it itself."""
        source = str(self._tokenizer.chat_template)
        name = found[1] if (found := re.search(r"</(\w+:think)>", source)) else "think"
        own = (tags for tags in _REASONING_TAGS if tags[1].strip() in source)
        return next(own, (f"<{name}>\n", f"\n</{name}>\n\n"))

    @cached_property
    def text_ends_turn(self) -> bool:
        """Whether text beside calls is put after their results and ends the turn, as Gemma 4 has it."""
        return _NOTE in self._render(_exchange(self._arguments, content=_NOTE)).partition(_RESULT)[2]

    @cached_property
    def takes_any_id(self) -> bool:
        return bool(self._render(_exchange(self._arguments, id_prefix="call_of_any_length_")))

    @cached_property
    def late_system(self) -> Literal["in_place", "moved", "lost"]:
        """What becomes of a system message that is not the first message."""
        note = {"role": "system", "content": _NOTE}
        text = self._render([_QUESTION, _TEXT_REPLY, note, _QUESTION])
        return "in_place" if _NOTE in text.partition(MARK)[2] else "moved" if _NOTE in text else "lost"

    def sample_reply(self) -> str | None:
        """`SAMPLE_CALL` as the model would write it. None if the template writes it in no known format."""
        if not self.arguments_as:
            write = self.formats[0].write
            return write([(SAMPLE_CALL.name, SAMPLE_CALL.arguments)]) if write else None
        return self._reply_in(self._rendered_format) if self._rendered_format else None

    def after_calls(self, text: str, of_format: Format | None = None) -> str | None:
        """What follows the calls in a rendered conversation whose last call's last value is `MARK`."""
        of_format, rest = of_format or self.formats[0], text.partition(MARK)[2]
        if not (closer := re.search(of_format.tail or of_format.closes, rest, re.DOTALL)):
            return None
        ends = (at for token in self._end_tokens if (at := rest.find(token, closer.start(), closer.end())) >= 0)
        return rest[min(ends, default=closer.end()) :]

    @cached_property
    def _rendered_format(self) -> Format | None:
        # The built-in formats come first: they recognise malformed calls, and their patterns are known to be linear.
        found = next(filter(self._round_trips, FORMATS), None)
        described = getattr(self._tokenizer, "response_template", None)
        if found or not (own := from_response_template(described, "")) or not self._round_trips(own):
            return found
        return from_response_template(described, self._reply_in(own).replace(MARK, "...").strip())

    def _round_trips(self, candidate: Format) -> bool:
        try:
            parser = ReplyParser([candidate], {SAMPLE_CALL.name: SAMPLE_TOOL["function"]["parameters"]})
        except re.error:  # a response template may use syntax that only the `regex` package has
            return False
        reply = self._reply_in(candidate)
        parsed = parser.parse(reply) if re.search(candidate.opens, reply, re.DOTALL) else None
        return parsed is not None and parsed.calls == [SAMPLE_CALL]

    def _reply_in(self, candidate: Format) -> str:
        if (after := self.after_calls(self._sample, candidate)) is None:
            return ""
        asking, whole = (text.partition(_QUESTION["content"])[2] for text in (self._render([_QUESTION]), self._sample))
        header = re.sub(r"<[^>]*$", "", os.path.commonprefix([before_reasoning(asking), whole]))  # noqa: RUF071
        return whole[len(header) : len(whole) - len(after)]

    @property
    def _arguments(self) -> Any:
        return json.dumps(SAMPLE_CALL.arguments) if self.arguments_as == "json" else SAMPLE_CALL.arguments

    @cached_property
    def _sample(self) -> str:
        return self._render(_exchange(self._arguments))

    @property
    def _dialogue(self) -> str:
        return self._render([_QUESTION, _TEXT_REPLY, _QUESTION])

    def _render(self, messages: Messages) -> str:
        try:
            return self._template.render(messages)
        except Exception:  # a template can raise anything
            return ""


def _exchange(arguments: Any, calls: int = 1, id_prefix: str = "sampleid", **reply: str) -> Messages:
    ids, function = [f"{id_prefix}{i}" for i in range(calls)], {"name": SAMPLE_CALL.name, "arguments": arguments}
    listed = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "content": _RESULT, "name": SAMPLE_CALL.name, "tool_call_id": each} for each in ids]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": listed, **reply}, *results]
