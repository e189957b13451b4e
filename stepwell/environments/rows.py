"""Finds the prompt and the answer in a dataset's rows, and applies the prompt template."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepwell.configs.inputs import RowsConfig
from stepwell.environments.cells import BadRow, as_text, lettered, parse_cell
from stepwell.environments.final_messages import are_clearly_prefills, are_prefills
from stepwell.environments.messages import Messages, as_messages
from stepwell.errors import BadInput

PROMPT_KEYS = ("prompt", "question", "problem", "messages", "instruction", "input", "query")
_VERL_ANSWER = "reward_model.ground_truth"
ANSWER_KEYS = (
    *("answer", _VERL_ANSWER, "ground_truth", "expected_answer"),
    *("solution", "output", "target", "answerkey"),
)
MAX_DEPTH = 100

# `\boxed{answer}` shows the model a format. Filling it in would give the answer away.
_FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^{}]+)\}")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_LETTERED = ":lettered"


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


def column_names(settings: RowsConfig) -> frozenset[str]:
    """The columns that a row may be asked for, in lower case."""
    keys = [*PROMPT_KEYS, *ANSWER_KEYS, settings.prompt_key, settings.answer_key, *_fields(settings.prompt_template)]
    return frozenset(name.strip().lower() for key in keys if key for name in (key, key.partition(".")[0]))


class RowParser:
    """Reads one file's rows, with the columns that its first row has. `section` is the recipe key of `settings`."""

    def __init__(
        self, settings: RowsConfig, section: str, first: dict[str, Any], look_ahead: Callable[[], list[dict[str, Any]]]
    ) -> None:
        """`look_ahead` gives the few rows that follow the one being read."""
        self._settings, self._section, self._template = settings, section, settings.prompt_template
        self._prompt_key = self._find_column(first, "prompt_key", PROMPT_KEYS)
        self._answer_key = self._find_column(first, "answer_key", ANSWER_KEYS)
        self._joins_input = self._prompt_key == "instruction" and not settings.prompt_key
        self._needs_prompt = self._template is None or "prompt" in _fields(self._template)
        self._fields = self._fields_in(first)
        if self._needs_prompt and self._prompt_key is None:
            raise BadRow(
                f"no prompt column among {', '.join(first) or 'no columns':.500}. "
                f"Name it with {section}.prompt_key=COLUMN, or call it {', '.join(PROMPT_KEYS[:3])}."
            )
        if not self._needs_prompt and not self._fields:
            raise BadRow(
                f"{section}.prompt_template names no column, so every prompt would be the same. "
                f"Write {{prompt}} in it, or one of {', '.join(first):.500} in braces."
            )
        self._look_ahead, self._continues = look_ahead, settings.continue_final_message
        self._names: tuple[str, ...] = ()
        self._spelling: dict[str, str] = {}
        self._has_stray_spaces = self._prefers_verl_answer = False

    def read(self, columns: dict[str, Any]) -> tuple[str | Messages, Any, dict[str, Any]]:
        """The prompt, the answer and the columns."""
        if tuple(columns) != self._names:
            self._index_columns(columns)
        if self._has_stray_spaces:
            columns = {name.strip(): value for name, value in columns.items()}
        prompt, answer = self._prompt_and_answer(columns)
        if not isinstance(prompt, str) and (messages := as_messages(prompt)):
            prompt = messages
            if (final := _final_message(messages)) is not None and not self._continues_final_messages(columns):
                prompt, answer = messages[:-1], answer if self._answer_key else final
        elif not self._needs_prompt:
            prompt = ""
        elif not isinstance(prompt, str) or not prompt.strip():
            found = "missing or empty" if prompt is None or isinstance(prompt, str) else f"{prompt!r:.60}"
            raise BadRow(
                f"the prompt {self._prompt_key!r} is {found}. "
                "It must be text, or a list of messages with `role` and `content`."
            )
        elif self._joins_input and (extra := self._get(columns, "input")) not in (None, ""):
            prompt = f"{prompt}\n\n{as_text(extra)}"
        if self._template is not None:
            prompt = self._apply_template(self._template, prompt, columns)
        return prompt, as_text(answer) if isinstance(answer, (int, float)) else answer, columns

    def _prompt_and_answer(self, columns: dict[str, Any]) -> tuple[Any, Any]:
        prompt, answer = self._get(columns, self._prompt_key), self._get(columns, self._answer_key)
        if self._prefers_verl_answer and (truth := _lookup(columns, _VERL_ANSWER)) not in (None, ""):
            answer = truth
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

    def _index_columns(self, columns: dict[str, Any]) -> None:
        """Checks the column names once for each run of rows that share them."""
        self._names = tuple(columns)
        self._spelling = {name.strip().lower(): name.strip() for name in columns}
        self._has_stray_spaces = any(name != name.strip() for name in columns)
        if len(self._spelling) < len(columns):
            for name in columns:
                other, used = self._spelling[name.strip().lower()], (self._prompt_key, self._answer_key)
                lost_by_stripping = name != name.strip() and name.strip() in columns
                if lost_by_stripping or (name.strip() != other and other.lower() in used):
                    raise BadRow(f"has the column {other!r} twice, apart from letter case or spaces. Rename one.")
        self._answer_key = self._answer_key or self._find_column(columns, "answer_key", ANSWER_KEYS)
        # verl's scripts often leave the source's own `answer` in the row, which is a whole solution in GSM8K.
        self._prefers_verl_answer = "reward_model" in self._spelling and not self._settings.answer_key
        if differing := self._fields ^ self._fields_in(columns):
            raise BadRow(f"the prompt template names the column {min(differing)!r}, which only some rows have.")

    def _get(self, columns: dict[str, Any], key: str | None) -> Any:
        if key in columns:
            return columns[key]
        return columns[self._spelling[key]] if key in self._spelling else key and _lookup(columns, key)

    def _find_column(self, row: dict[str, Any], setting: str, usual: tuple[str, ...]) -> str | None:
        named: str | None = getattr(self._settings, setting)
        if named and _lookup(row, named, ...) is ...:
            raise BadRow(f"has no column {named!r}. Set {self._section}.{setting} to one of {', '.join(row):.500}.")
        return named or next((name for name in usual if _lookup(row, name, ...) is not ...), None)

    def _fields_in(self, row: dict[str, Any]) -> set[str]:
        return {name for name in _fields(self._template) - {"prompt"} if _lookup(row, name, ...) is not ...}

    def _apply_template(self, template: str, prompt: str | Messages, columns: dict[str, Any]) -> str | Messages:
        if isinstance(prompt, str):
            return self._fill_template(template, prompt, columns)
        last = max((place for place, message in enumerate(prompt) if message["role"] == "user"), default=None)
        if last is None:
            raise BadRow("has no user message to apply the prompt template to.")
        filled = prompt[last] | {"content": self._fill_template(template, prompt[last]["content"], columns)}
        return [*prompt[:last], filled, *prompt[last + 1 :]]

    def _fill_template(self, template: str, prompt: str, columns: dict[str, Any]) -> str:
        def replace(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if (column := (name or "").removesuffix(_LETTERED)) in self._fields:
                return (as_text if column == name else lettered)(self._get(columns, column))
            return prompt if name == "prompt" else escaped or match[0]

        if not (text := _FIELD.sub(replace, template)).strip():
            raise BadRow("the prompt template gives an empty prompt.")
        return text


def _fields(template: str | None) -> set[str]:
    return {name.removesuffix(_LETTERED) for _, name in _FIELD.findall(template or "") if name}


def _final_message(messages: Messages) -> str | None:
    return str(messages[-1]["content"]) if len(messages) > 1 and messages[-1]["role"] == "assistant" else None


def _lookup(row: Any, key: str, missing: Any = None) -> Any:
    """A column, whatever its letter case and stray spaces. A dotted key reaches into nested ones."""
    if isinstance(row, str) and row.startswith(('{"', "{'")):
        row = parse_cell(row)
    if not isinstance(row, dict):
        return missing
    if key in row:
        return row[key]
    loose = {str(name).strip().lower(): value for name, value in row.items()}
    key = key.strip().lower()
    head, dot, rest = key.partition(".")
    return _lookup(loose.get(head), rest, missing) if dot and key not in loose else loose.get(key, missing)
