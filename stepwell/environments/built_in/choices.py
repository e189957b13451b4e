"""The built-in `multiple_choice` reward."""

import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from pydantic import PrivateAttr

from stepwell.environments.built_in.answers import final_answer
from stepwell.environments.built_in.base import BuiltIn
from stepwell.environments.built_in.reasoning import own_words, without_reasoning
from stepwell.environments.built_in.text import plain
from stepwell.environments.cells import BadRow, as_text, choice_items, choice_text, parse_cell
from stepwell.environments.rows import Row
from stepwell.errors import BadInput

_ONLY_A_LETTER = re.compile(r"(?i)\W*(?:(?:option|choice)\W+)?([a-z])\W*")
# A letter that a word follows is "A cat" or "I think", unless that word begins a reason. A list is no choice.
_LEADING_LETTER = re.compile(
    r"\W*(?:(?i:option|choice)\W+)?([A-Z])"
    r"(?:[*$]*[).:,\]\n](?!\W*(?:or\W+|and\W+)?[A-Z][).,]*(?:[).,]|$))|\s+(?:[-(]|(?:because|since|as|is)\b))"
)
_INDEX = re.compile(r"(\d{1,2})(?:[.,]0+)?")
_COLUMN_OF_ONE = re.compile(r"(?i)(?:(?:option|choice)[ _]?|op)?[a-j]|(?:option|choice)[ _]?\d")
_LETTERED = re.compile(r"(?m)^[ *-]*([AB])[.):]|\b([AB])\)")


class MultipleChoice(BuiltIn):
    """1 if the reply chooses the true letter. With choices in the row, `answer` may be an index from 0, or an entry."""

    _by_entry: dict[str, Row] = PrivateAttr(default_factory=dict)
    """For each file, a row whose answer is a number that can only be an entry."""
    _by_index: dict[str, Row] = PrivateAttr(default_factory=dict)
    """For each file, a row whose answer is read as an index, but is also another entry."""

    def __call__(
        self, completion: str, answer: Any, choices: Any = None, options: Any = None, reply_prefix: str = ""
    ) -> float:
        entries, labels = _entries(options if choices is None else choices)
        letters, own = _true_letters(answer, entries, labels), own_words(completion, reply_prefix)
        last_line = own.rpartition("\n")[2]
        marked = final_answer(without_reasoning(reply_prefix + completion))
        given = marked or (last_line if _ONLY_A_LETTER.fullmatch(last_line) else own)
        return float(_choice(given, entries) in letters)

    def check_row(self, row: Row, source: str, system_prompt: str | None = None) -> None:
        where, column = f"{source}, line {row.line}", "options" if row.columns.get("choices") is None else "choices"
        entries, labels = _entries(row.columns.get(column))
        try:
            letters = _true_letters(row.answer, entries, labels)
        except ValueError as error:
            raise BadInput(f"{where}: {error}. Correct it, or name another column with data.answer_key.") from None
        if _INDEX.fullmatch(truth := str(row.answer).strip()) and truth in entries and not labels:
            if int(truth.partition(".")[0].partition(",")[0]) >= len(entries):
                self._by_entry.setdefault(source, row)
            elif letters != [ascii_uppercase[entries.index(truth)]]:
                self._by_index.setdefault(source, row)
        fields = f"\\n{{{column}:lettered}}"
        if not entries and len(names := [name for name in row.columns if _COLUMN_OF_ONE.fullmatch(name)]) > 2:
            entries = [as_text(row.columns[name]) for name in names]
            fields = "".join(f"\\n{letter}. {{{name}}}" for letter, name in zip(ascii_uppercase, names, strict=False))
        if missing := _not_shown(entries, row, system_prompt):
            raise BadInput(
                f"{where}: the prompt lacks the choices, such as {missing!r:.60}, so the model could only guess a "
                f'letter. Add them in the recipe, under `data:`, with prompt_template: "{{prompt}}{fields}".'
            )

    def check_rows_together(self) -> None:
        for source, row in self._by_index.items():
            if other := self._by_entry.get(source):
                raise BadInput(
                    f"{source}, line {row.line}: the answer {row.answer} is ambiguous: it may be an index from 0, or "
                    f"the choice with that text, as in line {other.line}. Write the answers as letters."
                )


def _entries(choices: Any) -> tuple[list[str], list[str]]:
    """The choices' texts, and the labels that the row gives them, as ARC's rows do."""
    if isinstance(choices, str) and choices.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            choices = parse_cell(choices)
    items = choice_items(choices) or []
    is_arc = isinstance(choices, dict) and isinstance(choices.get("text"), list)
    labels = choices.get("label") if is_arc else None
    labels = labels or [each["label"] for each in items if isinstance(each, dict) and "label" in each]
    return [plain(choice_text(each)) for each in items[: len(ascii_uppercase)]], [str(label) for label in labels]


def _true_letters(answer: Any, entries: list[str], labels: list[str]) -> list[str]:
    letters = []
    for each in (answer or [""]) if isinstance(answer, list) else [answer]:
        truth = str(each).strip()
        if truth in labels[: len(entries)]:
            letter: str | None = ascii_uppercase[labels.index(truth)]
        elif (index := _INDEX.fullmatch(truth)) and int(index[1]) < len(entries):
            letter = ascii_uppercase[int(index[1])]
        else:
            letter = _choice(truth, entries)
        if not letter or (entries and letter not in ascii_uppercase[: len(entries)]):
            among = f"one of the row's {len(entries)} choices" if entries else "a column `choices`"
            raise ValueError(f"the answer {truth!r:.80} is not a letter, an index from 0 or the text of {among}")
        letters.append(letter)
    return letters


def _choice(text: str, entries: list[str]) -> str | None:
    """The entry "E. coli" is no choice of E, but a lone letter is a letter first."""
    lone = _ONLY_A_LETTER.fullmatch(text)
    if plain(text) in entries and not (lone and lone[1].upper() in ascii_uppercase[: len(entries)]):
        return ascii_uppercase[entries.index(plain(text))]
    match = lone or _LEADING_LETTER.match(text)
    return match[1].upper() if match else None


def _not_shown(entries: list[str], row: Row, system_prompt: str | None) -> str | None:
    """The first entry that the prompt lacks, unless the prompt lists choices in words of its own."""
    messages = [row.prompt] if isinstance(row.prompt, str) else [message["content"] for message in row.prompt]
    prompt = "\n".join([system_prompt or "", *messages])
    shown = _words(prompt)
    missing = next((entry for entry in entries if _words(entry).strip() and _words(entry) not in shown), None)
    return None if missing is None or _has_lettered_lines(prompt) else missing


def _has_lettered_lines(prompt: str) -> bool:
    return {"A", "B"} <= {first or inline for first, inline in _LETTERED.findall(prompt)}


def _words(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])
