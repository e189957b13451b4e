"""Writes an assistant's message as the model would generate it: from the end of its prompt to its end token."""

import os
import re
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from stepwell.environments.cells import BadRow
from stepwell.environments.chat_template import ChatTemplate
from stepwell.environments.messages import Messages
from stepwell.environments.tool_calls.parser import REASONING
from stepwell.environments.tool_calls.support import MARK, TAG, ToolSupport

Render = Callable[[Messages, bool], str]
"""Renders messages, and then the generation prompt if the second argument is true."""

_OPENS, _CLOSES = (re.compile("|".join(tags)) for tags in zip(*REASONING, strict=True))
_TAGS = re.compile(f"{_OPENS.pattern}|{_CLOSES.pattern}")
_LAST_TAGS = re.compile(rf"(?:(?:{_TAGS.pattern})\s*)+\Z")
_FIRST_TAGS = re.compile(rf"\A(?:\s*(?:{_TAGS.pattern}))+\s*")
_TAIL_CHARS = 100
_QUESTION = {"role": "user", "content": "?"}

REASONING_AS_TEXT = "the chat template has no place for a reply's reasoning, so it is trained in tags before the reply."
TEXT_LEFT_OUT = "the chat template leaves out the text of a message that has tool calls, so only its calls are trained."


class TurnWriter:
    def __init__(
        self, template: ChatTemplate, support: ToolSupport, end_tokens: Collection[str], eos: Callable[[], str]
    ) -> None:
        """`end_tokens` are those at which generation stops."""
        self._template, self._support, self._end_tokens, self._eos = template, support, end_tokens, eos

    def write(self, render: Render, history: Messages, prompt: str, message: dict[str, Any], notes: set[str]) -> str:
        """`prompt` is the generation prompt after `history`. `notes` gains what the user should be told."""
        opened = found[0] if (found := _LAST_TAGS.search(prompt[-_TAIL_CHARS:])) else ""
        is_open = bool(opened) and not _CLOSES.search(opened)
        reasoning, content = _split_reasoning(message, is_open)
        if reasoning and opened and not is_open:
            if not message.get("had_only_text"):
                raise BadRow(
                    "a reply has reasoning, but the chat template's prompt turns reasoning off. Turn it on in "
                    "policy.tokenizer.chat_template_kwargs, such as with enable_thinking=true, or remove the reasoning."
                )
            reasoning, message = "", _with_reasoning(message, "")
            notes.add(TEXT_LEFT_OUT)
        separated = message if content == message["content"] else _with_reasoning(message, reasoning)
        separated = separated | {"content": content}
        forms = [separated] + [message] * (separated != message)
        if is_open and not reasoning:  # to learn how the template closes the block
            forms.append(_with_reasoning(separated, MARK))
        for form in forms:
            whole = render([*history, form], False)
            text = whole[len(prompt) :].replace(MARK, "")
            if whole.startswith(prompt) and _is_well_formed(opened, text, reasoning, separated):
                break
        else:
            text = self._rewrite(render, history, _with_reasoning(separated, reasoning), opened, notes)
        if not all(part.strip() in text for part in _TAGS.split(content)):
            if not message.get("tool_calls"):
                raise BadRow(f"the chat template leaves out or alters the reply {content!r:.60}.")
            notes.add(TEXT_LEFT_OUT)
        for call in message.get("tool_calls") or ():
            if (name := call["function"]["name"]) not in text:
                raise BadRow(f"the chat template leaves out the call of {name!r:.60}.")
        return self._end(text, has_calls=bool(message.get("tool_calls") and self._support.arguments_as))

    def _rewrite(self, render: Render, history: Messages, message: dict[str, Any], opened: str, notes: set[str]) -> str:
        """For a template whose finished turn does not go on from its generation prompt, or lacks the reasoning."""
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + MARK}]
        header = render(marked, True).rpartition(MARK)[2].removesuffix(opened)
        reasoning: str = message.get("reasoning_content", "")

        def turn(form: dict[str, Any]) -> str:
            _, found, text = render([*marked, form], False).rpartition(MARK)
            if not found:
                raise BadRow("the chat template leaves out the message before a reply.")
            return text[len(header) if text.startswith(header) else len(_shared_start(header, text)) :]

        if not opened and _is_well_formed("", text := turn(message), reasoning, message):
            return text
        answer = _FIRST_TAGS.sub("", turn(_with_reasoning(message, "")))
        if _CLOSES.search(opened):
            return answer
        opens, closes = self._support.reasoning_tags
        if opened:
            return reasoning + closes + answer
        notes.add(REASONING_AS_TEXT)
        return " " * answer.startswith(" ") + opens + reasoning + closes + answer.removeprefix(" ")

    def _end(self, text: str, has_calls: bool) -> str:
        written, ending = self._endings
        if not has_calls:
            if not text.endswith(written):
                return text.rstrip()
            return text.removesuffix(written).removesuffix(ending) + ending  # data may spell the end token itself
        text = text.removesuffix(written.removeprefix(ending) if written.startswith(ending) else "").rstrip()
        end = self._support.call_end or ("" if written.strip() else ending)
        return text if text.endswith(end) else text.removesuffix(ending) + end

    @cached_property
    def _endings(self) -> tuple[str, str]:
        """What the template writes after the last reply's text, and what the model must write there."""
        exchange = [_QUESTION, {"role": "assistant", "content": MARK}]
        written = self._template.render_finished(exchange).partition(MARK)[2]
        if stops := [written.find(token) + len(token) for token in self._end_tokens if token in written]:
            return written, written[: min(stops)]
        try:
            followed = self._template.render([*exchange, _QUESTION]).partition(MARK)[2]
        except Exception:  # a template for single turns can raise anything
            followed = ""
        tag = re.match(rf"\s*(?:{TAG})", followed)
        if tag and self._template.render_closed(exchange).endswith(MARK + written) and written.strip():
            return written, tag[0]  # the template opens the next turn even when it is not asked to
        if written.strip():
            return written, _shared_start(written, followed).rstrip() or written.rstrip()
        # GLM has no end token: it stops at the header of the next message.
        return written, tag[0] if tag else self._eos()


def _split_reasoning(message: dict[str, Any], is_open: bool) -> tuple[str, str]:
    """The reasoning and the text. Reasoning may be in the content, in tags, of which the prompt may have the first."""
    content: str = message["content"]
    if reasoning := (message.get("reasoning_content") or "").strip():
        return reasoning, content
    opens = _OPENS.match(text := content.lstrip())
    if (opens or is_open) and (closes := _CLOSES.search(text)):
        return text[opens.end() if opens else 0 : closes.start()].strip(), text[closes.end() :].lstrip()
    return "", content


def _with_reasoning(message: dict[str, Any], reasoning: str) -> dict[str, Any]:
    """Templates test for the key, not for its value."""
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"reasoning_content": reasoning} if reasoning else others


def _is_well_formed(opened: str, text: str, reasoning: str, message: dict[str, Any]) -> bool:
    """Whether `text` has the reasoning, in one block, and closes the block that the prompt `opened`."""
    if reasoning:
        if text.count(reasoning) <= message["content"].count(reasoning):  # the reply may repeat a short reasoning
            return False
        before = text.partition(reasoning)[0]
        if _CLOSES.search(before) or len(_OPENS.findall(opened + before)) > 1:
            return False
    return not opened or bool(_CLOSES.search(opened + text))


def _shared_start(one: str, other: str) -> str:
    return re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([one, other]))  # noqa: RUF071 - two tags may begin alike
