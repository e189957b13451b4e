"""Decodes a reply's ids for the parser, keeping the special tokens that its format is made of."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from stepwell.environments.tool_calls.parser import REASONING, ReplyParser
from stepwell.environments.tool_calls.readers import Schemas
from stepwell.environments.tool_calls.reply import ParsedReply
from stepwell.environments.tool_calls.support import ToolSupport

_WINDOW = 64
"""How many of a prompt's last tokens are decoded first, in search of the start of the reply."""


class ReplyDecoder:
    def __init__(
        self, tokenizer: Any, special: Mapping[int, str], shown_ids: Collection[int], support: ToolSupport
    ) -> None:
        """`shown_ids` are the special tokens that stay in a reply's text."""
        self._tokenizer, self._special, self._shown_ids, self._support = tokenizer, special, shown_ids, support

    def parse(self, ids: list[int], prompt_ids: Sequence[int], schemas: Schemas) -> ParsedReply | None:
        """`ids` are without their stop token. None if the reply is plain text."""
        text = self._decode([i for i in ids if i not in self._special or i in self._kept_ids])
        text = text.removesuffix(self._support.call_end)  # where that is no token, the model spells it
        if not (parsed := ReplyParser(self._support.formats, schemas).parse(text, self._prefill(prompt_ids))):
            return None
        content, reasoning = parsed.content, parsed.reasoning
        for i in sorted(self._kept_ids.intersection(ids).difference(self._shown_ids)):
            content, reasoning = content.replace(self._special[i], ""), reasoning.replace(self._special[i], "")
        return replace(parsed, content=content, reasoning=reasoning)

    @cached_property
    def _kept_ids(self) -> set[int]:
        markers = "".join(each.example + each.markers for each in self._support.formats)
        tags = re.compile("|".join(tag for pair in REASONING for tag in pair))
        return {i for i, text in self._special.items() if text in markers or tags.fullmatch(text)} | {*self._shown_ids}

    def _prefill(self, prompt_ids: Sequence[int]) -> str:
        """What the prompt holds of the reply, without whitespace, which decoding does not always restore."""
        starts, size = self._support.reply_starts, _WINDOW
        while True:
            tail = "".join(self._decode(list(prompt_ids[-size:])).split())
            if ends := [tail.rfind(start) + len(start) for start in starts if start in tail]:
                return tail[max(ends) :]
            if not starts or size >= len(prompt_ids):  # a tag further back may be one that the question mentions
                return tag[0] if (tag := re.search(r"[<\[][^<\[]*[>\]]\Z", tail)) else ""
            size *= 8

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
