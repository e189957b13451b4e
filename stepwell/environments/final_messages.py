"""Tells whether rows' final assistant messages start the reply or are whole replies, as in data for fine-tuning."""

import re
from collections.abc import Sequence

_OPEN_END = re.compile(r"(?:[:=,{(]|\b(?:is|are|that)|<think>|<answer>|```\w+)\s*\Z")
_MARKED_ANSWER = re.compile(r"\\boxed\{[^}]{1,999}\}|[^>\s]\s{0,9}</answer>|####\s*\S|\S\s{0,9}```\s*\Z")
_CLOSING = ".!?)]}$*\"'。"
_MAJORITY = 4


def are_starts(finals: Sequence[tuple[str, str]]) -> bool | None:
    """From the messages of a few rows, each with the row's answer. None if they could be either."""
    texts = [text for text, _ in finals]
    # The same words before different answers can't be those answers, even where they happen to hold one.
    lead_ins = {text for text, answer in finals if texts.count(text) > 1 and not _gives(text, answer)}
    starts = [text in lead_ins or _breaks_off(text) for text in texts]
    wholes = sum(not is_start and _gives(*final) for is_start, final in zip(starts, finals, strict=True))
    if sum(starts) > _MAJORITY * wholes or (len(finals) == 1 and not wholes):
        return True
    return False if wholes > _MAJORITY * sum(starts) else None


def are_clearly_starts(texts: Sequence[str]) -> bool:
    """Where no answer stands beside them, and so they may be the answers."""
    return all(map(_breaks_off, texts)) or (len(texts) > 1 and len(set(texts)) == 1 and len(texts[0].split()) > 2)


def _breaks_off(text: str) -> bool:
    return bool(_OPEN_END.search(text[-100:]))


def _gives(text: str, answer: str) -> bool:
    if not answer or _MARKED_ANSWER.search(text):
        return True
    answer = answer.rpartition("####")[2].strip()
    if len(answer) > 1:  # the letter A is not the word "a"
        text, answer = text.casefold(), answer.casefold()
    text, answer = (re.sub(r"(?<=\d),(?=\d{3})", "", each).strip() for each in (text, answer))
    if len(answer) > 100:
        return answer in text
    return text.endswith((answer, *_CLOSING)) and bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text))
