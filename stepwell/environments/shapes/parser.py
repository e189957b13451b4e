"""What SFT's and DPO's rows have in common: a prompt, and the columns for a system message, a history and tools."""

from abc import ABC, abstractmethod
from typing import Any

from stepwell.environments.cells import BadRow, as_text, parse_cell
from stepwell.environments.columns import ColumnReader, first_column, lookup
from stepwell.environments.example_rows import as_conversation, store
from stepwell.environments.examples import Example
from stepwell.environments.messages import Messages
from stepwell.environments.shapes.conversations import NothingToTrain, read_messages, without_nan
from stepwell.environments.shapes.tools import read_tools

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
REPLY_KEYS = ("completion", "response", "solution", "output")
CHOSEN_KEYS = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED_KEYS = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
OPENAI_PROMPT = "input.messages"
_TOOL_KEYS = ("tools", "functions")


class ExampleParser(ColumnReader, ABC):
    def read(self, columns: dict[str, Any]) -> tuple[Example, tuple[Any, Any, dict[str, Any]]]:
        """The example, and the values that the copy holds for it."""
        columns = self._stripped(columns)
        cells = without_nan(columns)
        example, answer = self._example(cells), self._answer(cells)
        answers = [as_text(answer) if isinstance(answer, int | float) else answer] if self._answer_key else []
        if example.prompt is None or (answers and read_messages(answer)):
            answers = []
        return example, (*store(example, answers), dict(sorted(columns.items())))

    @abstractmethod
    def _example(self, columns: dict[str, Any]) -> Example: ...

    def _optional(self, columns: dict[str, Any], *names: str) -> Any:
        for name in names:
            if name in self._spelling and (value := columns[self._spelling[name]]):
                return value
        return None

    def _prompt(self, columns: dict[str, Any]) -> str | Messages:
        value = self._get(columns, self._prompt_key)
        if messages := read_messages(value):
            return messages
        if self._needs_prompt and (value in (None, []) or (isinstance(value, str) and not value.strip())):
            if lookup(columns, str(self._prompt_key), ...) is ... and (
                other := first_column(columns, (*CONVERSATION_KEYS, "prompt", "question", "instruction", "text"))
            ):
                raise BadRow(
                    f"has {other!r}, but the file's first row has {self._prompt_key!r}, and decides the shape of all. "
                    "Put each shape in a file of its own, and name their folder."
                )
            raise NothingToTrain(f"has an empty {self._prompt_key!r}")
        prompt = self._text_prompt(value, columns)
        # Dolly's name for Alpaca's `input`.
        if self._joins_input and not self._template and (context := self._optional(columns, "context")):
            return f"{prompt}\n\n{as_text(context)}"
        return prompt

    def _templated(self, prompt: str | Messages, columns: dict[str, Any]) -> str | Messages:
        return prompt if self._template is None else self._apply_template(self._template, prompt, columns)

    def _history(self, columns: dict[str, Any]) -> Messages:
        """Alpaca's earlier turns, as pairs of a question and its reply. Other text in such a column is no history."""
        history = self._optional(columns, "history")
        if isinstance(history, str):
            history = parse_cell(history) if history.lstrip().startswith("[") else None
        if not history:
            return []
        if messages := read_messages(history):
            return messages
        if not (
            isinstance(history, list) and all(isinstance(each, list | tuple) and len(each) == 2 for each in history)
        ):
            raise BadRow(f"its `history` is {history!r:.60}. It must be messages, or a list of [prompt, reply] pairs.")
        roles = ("user", "assistant")
        return [{"role": roles[i], "content": as_text(pair[i])} for pair in history for i in (0, 1)]

    def _assemble(self, prompt: str | Messages, replies: list[str | Messages], columns: dict[str, Any]) -> Example:
        system = self._optional(columns, "system", "system_prompt")
        if isinstance(system, str) and system.strip() and (isinstance(prompt, str) or prompt[0]["role"] != "system"):
            prompt = [{"role": "system", "content": system}, *as_conversation(prompt, "user")]
        if not (isinstance(prompt, str) or any(each["content"].strip() for each in prompt)):
            raise NothingToTrain("has an empty prompt")
        # Beside a text prompt, `functions` is more often source code.
        tools = self._optional(columns, "tools") if isinstance(prompt, str) else self._optional(columns, *_TOOL_KEYS)
        if self._prompt_key == OPENAI_PROMPT:
            tools = self._get(columns, "input.tools")
        return Example(prompt, replies, read_tools(tools) if tools else ())

    def _refuse_prefill(self) -> BadRow:
        return BadRow(
            f"the prompt {self._prompt_key!r} ends with an assistant message, which SFT and DPO can't continue. "
            "Move that text to the start of the reply."
        )
