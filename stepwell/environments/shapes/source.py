"""Reads one source's rows for SFT or DPO, and decides what becomes of those that teach nothing."""

from collections.abc import Callable
from typing import Any

from stepwell.configs.inputs import DataConfig, RowsConfig
from stepwell.environments.cells import BadRow
from stepwell.environments.columns import column_names
from stepwell.environments.example_rows import as_conversation
from stepwell.environments.examples import Example
from stepwell.environments.shapes import parser
from stepwell.environments.shapes.conversations import NoReply, NothingToTrain, has_empty_turn
from stepwell.environments.shapes.dpo import DpoParser
from stepwell.environments.shapes.sft import SftParser
from stepwell.errors import BadInput

_USED_BY = {
    "continue_final_message": ("grpo",),
    "completion_key": ("sft",),
    "chosen_key": ("dpo",),
    "rejected_key": ("dpo",),
    "skip_untrainable_rows": ("sft", "dpo"),
}
_MAX_DOUBTFUL_SHARE = 0.05
"""Public preference sets hold a few such pairs. More than this is taken for a mistake in making the file."""
_ROWS_NAMED = 3


def refuse_unused_settings(data: DataConfig, kind: str) -> None:
    for section, settings in [("data", data), *((f"data.mixture.{i}", each) for i, each in enumerate(data.mixture))]:
        for name, kinds in _USED_BY.items():
            if kind not in kinds and getattr(settings, name):
                users = " and ".join(f"`{each}`" for each in kinds)
                raise BadInput(f"{section}.{name} has no effect under `{kind}`, only under {users}. Remove it.")


class _Tally:
    def __init__(self) -> None:
        self.rows = 0
        self._first: list[str] = []

    def add(self, file: str, line: int, problem: object) -> None:
        self.rows += 1
        if self.rows <= _ROWS_NAMED:
            self._first.append(f"{file}, line {line}: {problem}")

    def __str__(self) -> str:
        return "; ".join(self._first + [f"and {self.rows - _ROWS_NAMED:,} more"] * (self.rows > _ROWS_NAMED))


class ExampleSource:
    def __init__(self, settings: RowsConfig, section: str, kind: str) -> None:
        self._settings, self._section = settings, section
        self._make_parser = SftParser if kind == "sft" else DpoParser
        self._parser: parser.ExampleParser | None = None
        self._file, self._rows, self._skipped, self._doubtful = "", 0, _Tally(), _Tally()
        self._with_arguments = _Tally()
        usual = (*parser.CONVERSATION_KEYS, *parser.REPLY_KEYS, *parser.CHOSEN_KEYS, *parser.REJECTED_KEYS)
        named = (settings.completion_key, settings.chosen_key, settings.rejected_key)
        self.column_names = column_names(settings, *usual, *named, "text", "context", "completions")

    def read(self, file: str, line: int, columns: dict[str, Any]) -> tuple[Any, ...] | None:
        """The values that the copy holds for a row. None if it is left out."""
        if not self._parser or file != self._file:
            self._file, self._parser = file, self._make_parser(self._settings, self._section, columns)
        self._rows += 1
        if columns.get("chat_template_kwargs"):
            self._with_arguments.add(file, line, "has `chat_template_kwargs`")
        try:
            example, stored = self._parser.read(columns)
            if doubt := _doubt(example):
                if self._settings.skip_untrainable_rows:
                    raise NothingToTrain(doubt)
                self._doubtful.add(file, line, doubt)
        except NothingToTrain as problem:
            if not self._settings.skip_untrainable_rows:
                remedy = self._remedy("the row")
                if self._rows == 1 and isinstance(problem, NoReply):
                    remedy += " A file of prompts alone is for `grpo`."
                raise BadRow(f"{problem}, so there is nothing to train on. {remedy}") from None
            self._skipped.add(file, line, problem)
            return None
        return stored

    def finish(self, warn: Callable[[str], None]) -> None:
        skipped, doubtful = self._skipped, self._doubtful
        if skipped.rows == self._rows > 0:
            raise BadInput(f"{skipped}. No row has anything to train on. Check the columns that {self._section} names.")
        if skipped.rows:
            warn(f"{skipped.rows:,} of {self._rows:,} rows have nothing to train on, and are left out: {skipped}.")
        if self._with_arguments.rows:
            warn(
                f"{self._with_arguments}. That column is not read: all rows get policy.tokenizer.chat_template_kwargs."
            )
        share = f"{doubtful.rows:,} of {self._rows:,} pairs"
        if doubtful.rows > _MAX_DOUBTFUL_SHARE * self._rows:
            raise BadInput(f"{doubtful}. That is {share}, over {_MAX_DOUBTFUL_SHARE:.0%}. {self._remedy('them')}")
        if doubtful.rows:
            warn(f"{share} may be mistakes, but are kept: {doubtful}. {self._remedy('them')}")

    def _remedy(self, what: str) -> str:
        return f"Mend or remove {what}, or leave such rows out with {self._section}.skip_untrainable_rows=true."


def _doubt(example: Example) -> str | None:
    if len(example.replies) == 1:
        return None
    chosen, rejected = (as_conversation(reply, "assistant") for reply in example.replies)
    is_empty = [has_empty_turn(chosen), has_empty_turn(rejected)]
    if any(is_empty):
        return f"has an empty {'chosen' if is_empty[0] else 'rejected'} reply"
    return "has the same chosen and rejected reply" if chosen == rejected else None
