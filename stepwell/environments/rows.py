"""Finds the prompt and the answer in a dataset's rows."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepwell.configs.inputs import RowsConfig
from stepwell.environments.cells import BadRow, as_text, parse_cell
from stepwell.environments.columns import PROMPT_KEYS, ColumnReader
from stepwell.environments.final_messages import are_clearly_prefills, are_prefills
from stepwell.environments.messages import Messages, as_messages
from stepwell.errors import BadInput

MAX_DEPTH = 100

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Row:
    line: int
    """The row's line in its file, from 1."""
    prompt: str | Messages
    answer: Any
    """The true answer: text, even if it was typed as a number. A list or map stays as it is."""
    columns: dict[str, Any]
    dataset: str = ""
    """The name of the row's dataset in a mixture."""
    file: str = ""
    """The row's file, if the source is a folder or a glob."""


def too_deep(where: str) -> BadInput:
    return BadInput(f"{where}: is nested deeper than the limit of {MAX_DEPTH} levels.")


class RowParser(ColumnReader):
    """Reads rows whose replies the policy will write."""

    def __init__(
        self, settings: RowsConfig, section: str, first: dict[str, Any], look_ahead: Callable[[], list[dict[str, Any]]]
    ) -> None:
        """`look_ahead` gives the few rows that follow the one being read."""
        super().__init__(settings, section, first, PROMPT_KEYS)
        self._require_prompt(first)
        self._look_ahead, self._continues = look_ahead, settings.continue_final_message

    def read(self, columns: dict[str, Any]) -> tuple[str | Messages, Any, dict[str, Any]]:
        """The prompt, the answer and the columns."""
        columns = self._stripped(columns)
        prompt, answer = self._prompt_and_answer(columns)
        if not isinstance(prompt, str) and (messages := as_messages(prompt)):
            prompt = messages
            if (final := _final_message(messages)) is not None and not self._continues_final_messages(columns):
                prompt, answer = messages[:-1], answer if self._answer_key else final
        else:
            prompt = self._text_prompt(prompt, columns)
        if self._template is not None:
            prompt = self._apply_template(self._template, prompt, columns)
        return prompt, as_text(answer) if isinstance(answer, (int, float)) else answer, columns

    def _prompt_and_answer(self, columns: dict[str, Any]) -> tuple[Any, Any]:
        prompt, answer = self._get(columns, self._prompt_key), self._answer(columns)
        if isinstance(prompt, str) and "[" in prompt and _MESSAGES_AS_TEXT.match(prompt):
            prompt = parse_cell(prompt)
        return prompt, answer

    def _continues_final_messages(self, columns: dict[str, Any]) -> bool:
        """Decided once, from the first row that ends with an assistant message and the rows after it."""
        if self._continues is None:
            finals = []
            for row in (columns, *self._look_ahead()):
                with suppress(BadRow):  # reported when that row is read
                    prompt, answer = self._prompt_and_answer(row)
                    if (final := _final_message(as_messages(prompt) or [])) is not None:
                        finals.append((final, as_text(answer).strip()))
            if str(self._prompt_key).lower() == "prompt":
                self._continues = bool(self._answer_key) or are_clearly_prefills([text for text, _ in finals])
            else:
                self._continues = bool(self._answer_key) and are_prefills(finals)
        if self._continues is None:
            raise BadRow(
                "the rows' final assistant messages may be whole replies, or the starts of replies. Set "
                f"{self._section}.continue_final_message to true to continue them, or to false to leave them out."
            )
        return self._continues


def _final_message(messages: Messages) -> str | None:
    return str(messages[-1]["content"]) if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
