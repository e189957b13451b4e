"""Tells whether rows' final assistant messages are prefills to continue, or complete replies as in SFT data."""

import re
from collections.abc import Sequence

_OPEN_END = re.compile(r"(?:[:=,{(]|\b(?:is|are|that)|<think>|<answer>|```\w+)\s*\Z")
_MARKED_ANSWER = re.compile(r"\\boxed\{[^}]{1,999}\}|[^>\s]\s{0,9}</answer>|####\s*\S|\S\s{0,9}```\s*\Z")
_CLOSING = ".!?)]}$*\"'。"
_MAJORITY = 4


def are_prefills(finals: Sequence[tuple[str, str]]) -> bool | None:
    """Judges by a few rows' final messages, each paired with the row's answer. None if they could be either."""
    texts = [text for text, _ in finals]
    # The same words before different answers can't be those answers, even where they happen to hold one.
    repeated = {text for text, answer in finals if texts.count(text) > 1 and not _states_answer(text, answer)}
    starts = [text in repeated or _is_unfinished(text) for text in texts]
    complete = sum(not is_prefill and _states_answer(*final) for is_prefill, final in zip(starts, finals, strict=True))
    if sum(starts) > _MAJORITY * complete or (len(finals) == 1 and not complete):
        return True
    return False if complete > _MAJORITY * sum(starts) else None


def are_clearly_prefills(texts: Sequence[str]) -> bool:
    """The stricter test for rows without an answer column, whose final messages may be the answers."""
    return all(map(_is_unfinished, texts)) or (len(texts) > 1 and len(set(texts)) == 1 and len(texts[0].split()) > 2)


def _is_unfinished(text: str) -> bool:
    return bool(_OPEN_END.search(text[-100:]))


def _states_answer(text: str, answer: str) -> bool:
    if not answer or _MARKED_ANSWER.search(text):
        return True
    answer = answer.rpartition("####")[2].strip()
    if len(answer) > 1:  # the letter A is not the word "a"
        text, answer = text.casefold(), answer.casefold()
    text, answer = (re.sub(r"(?<=\d),(?=\d{3})", "", each).strip() for each in (text, answer))
    if len(answer) > 100:
        return answer in text
    return text.endswith((answer, *_CLOSING)) and bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text))
