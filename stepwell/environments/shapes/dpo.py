"""DPO's rows: a prompt and two replies, two whole conversations, or NeMo RL's ranked completions."""

from typing import Any

from stepwell.configs.inputs import RowsConfig
from stepwell.environments.cells import BadRow, parse_cell
from stepwell.environments.columns import ANSWER_KEYS, PROMPT_KEYS, first_column, lookup
from stepwell.environments.example_rows import as_conversation
from stepwell.environments.examples import Example
from stepwell.environments.messages import Messages
from stepwell.environments.shapes.conversations import (
    NothingToTrain,
    is_transcript,
    read_messages,
    read_reply,
    read_transcript,
    to_last_reply,
)
from stepwell.environments.shapes.parser import (
    CHOSEN_KEYS,
    CONVERSATION_KEYS,
    OPENAI_PROMPT,
    REJECTED_KEYS,
    REPLY_KEYS,
    ExampleParser,
)


class DpoParser(ExampleParser):
    def __init__(self, settings: RowsConfig, section: str, first: dict[str, Any]) -> None:
        nested = (OPENAI_PROMPT,) if "preferred_output" in first else ()
        super().__init__(settings, section, first, (*nested, *PROMPT_KEYS, *CONVERSATION_KEYS, "context"))
        self._keys = (
            self._find_column(first, "chosen_key", CHOSEN_KEYS),
            self._find_column(first, "rejected_key", REJECTED_KEYS),
        )
        self._is_ranked = not any(self._keys) and bool(first_column(first, ("completions",)))
        if not (all(self._keys) or self._is_ranked):
            raise self._no_pair(first)
        if str(self._keys[0]).lower() == str(self._keys[1]).lower() and not self._is_ranked:
            raise BadRow(f"{section}.chosen_key and rejected_key are both {self._keys[0]!r}. Name two columns.")
        chosen = None if self._is_ranked else lookup(first, str(self._keys[0]))
        if not (self._needs_prompt and (self._is_ranked or is_transcript(chosen) or read_messages(chosen))):
            self._require_prompt(first)

    def _example(self, columns: dict[str, Any]) -> Example:
        values = self._ranked(columns) if self._is_ranked else [self._column(columns, key) for key in self._keys]
        if all(map(is_transcript, values)):
            replies: list[str | Messages] = list(map(read_transcript, values))
        else:
            replies = list(map(_reply, values))
        whole = [reply for reply in replies if not isinstance(reply, str) and self._holds_prompt(reply)]
        if len(whole) == 1:
            raise BadRow("one reply is a whole conversation, and the other is not. Write both in the same way.")
        prompt: str | Messages
        if whole:
            prompt, replies = self._common_prefix(whole[0], whole[1], columns)
        else:
            prompt = self._shared_prompt(columns)
            replies = [reply if isinstance(reply, str) else to_last_reply(reply) for reply in replies]
        prompt = self._templated(prompt, columns)
        if not whole and (history := self._history(columns)):
            prompt = history + as_conversation(prompt, "user")
        return self._assemble(prompt, replies, columns)

    def _holds_prompt(self, reply: Messages) -> bool:
        return reply[0]["role"] != "assistant" or (not self._prompt_key and self._needs_prompt)

    def _column(self, columns: dict[str, Any], key: str | None) -> Any:
        if (value := self._get(columns, key)) is None:
            raise NothingToTrain(f"has no {key!r}")
        return value

    def _ranked(self, columns: dict[str, Any]) -> list[Any]:
        """The best and the worst. A lower rank is better."""
        entries = self._column(columns, "completions")
        entries = parse_cell(entries) if isinstance(entries, str) and entries.lstrip().startswith("[") else entries
        if not (isinstance(entries, list) and all(map(_is_ranked, entries))):
            raise BadRow('its `completions` must be a list of {"rank": 0, "completion": [messages]}, the best lowest.')
        if len({entry["rank"] for entry in entries}) < 2:
            raise NothingToTrain("has no two completions of different ranks")
        return [pick(entries, key=lambda entry: entry["rank"])["completion"] for pick in (min, max)]

    def _shared_prompt(self, columns: dict[str, Any]) -> str | Messages:
        if self._needs_prompt and not self._prompt_key:
            self._require_prompt(columns)
        prompt = self._prompt(columns)
        if isinstance(prompt, str):
            if not (is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:")):
                return prompt
            return read_transcript(prompt)[:-1]
        if prompt[-1]["role"] == "assistant":
            raise self._refuse_prefill()
        return prompt

    def _common_prefix(
        self, chosen: Messages, rejected: Messages, columns: dict[str, Any]
    ) -> tuple[Messages, list[str | Messages]]:
        if self._settings.prompt_key:
            raise BadRow(f"its replies hold their prompt, so {self._section}.prompt_key has no effect. Remove it.")
        chosen, rejected = to_last_reply(chosen), to_last_reply(rejected)
        end = min(len(chosen), len(rejected)) - 1
        end = next((place for place in range(end) if chosen[place] != rejected[place]), end)
        if not chosen[end]["role"] == rejected[end]["role"] == "assistant":
            raise NothingToTrain("has conversations that first differ in a message that is not the assistant's")
        while end and chosen[end - 1]["role"] == "assistant":
            end -= 1
        if not end:
            raise NothingToTrain("has no message for the assistant to reply to")
        given = read_messages(self._get(columns, self._prompt_key)) or []
        system = [each for each in given[:1] if each["role"] == "system" != chosen[0]["role"]]
        return system + chosen[:end], [chosen[end:], rejected[end:]]

    def _no_pair(self, first: dict[str, Any]) -> BadRow:
        lacking = [name for name, key in zip(("chosen", "rejected"), self._keys, strict=True) if not key]
        keys = " and ".join(f"{self._section}.{name}_key=COLUMN" for name in lacking)
        other = ""
        if len(lacking) == 2 and first_column(first, (*CONVERSATION_KEYS, *REPLY_KEYS, *ANSWER_KEYS, "text")):
            other = " Rows with one reply are for SFT: use an `sft` section in place of `dpo`."
        elif len(lacking) == 2 and self._prompt_key:
            other = " Prompts alone are for `grpo`."
        return BadRow(
            f"has no {' or '.join(lacking)} reply among {', '.join(first) or 'no columns':.500}, and DPO trains on "
            f"pairs. Set {keys}.{other}"
        )


def _reply(value: Any) -> str | Messages:
    if isinstance(value, bool) or (reply := read_reply(value)) is None:
        raise BadRow(f"a reply is {value!r:.60}. It must be text, or a list of messages with `role` and `content`.")
    return reply


def _is_ranked(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("rank"), int | float) and "completion" in entry
