"""Tells a reply's reasoning from the rest of it."""

import re

_NAMES = r"(?:\w{1,20}:)?(?:think|thinking|thought|reasoning)"
OPENING = re.compile(
    rf"<{_NAMES}>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>|<\|channel\|>analysis|<\|channel>"
)
_CLOSING = re.compile(
    rf"</{_NAMES}>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>|<channel\|>"
    r"|<\|channel\|>final<\|message\|>|assistantfinal"  # gpt-oss, with and without its special tokens
)
TAG = re.compile(f"(?P<opening>{OPENING.pattern})|{_CLOSING.pattern}")


def without_reasoning(turn: str) -> str:
    """Drops reasoning blocks. A lone closing tag ends all before it, and an unclosed block runs to the end."""
    kept, start, is_open = list[str](), 0, False
    end = len(turn.rstrip())
    for tag in TAG.finditer(turn):
        closes_again_at_the_end = start and tag.end() == end
        if not is_open and (tag["opening"] or closes_again_at_the_end):
            kept.append(turn[start : tag.start()])
        elif not is_open:
            kept.clear()
        start, is_open = tag.end(), bool(tag["opening"])
    rest = turn[start:]
    if is_open:  # a model that is still learning the format forgets to close the block before its answer
        rest = rest[rest.rfind("<answer>") :] if "<answer>" in rest and rest.rstrip().endswith("</answer>") else ""
    return "\n".join([*kept, rest]).strip()


def left_open(prefix: str) -> str:
    """The block of reasoning that is still open at the end, from its tag on. Empty if there is none."""
    tags = list(TAG.finditer(prefix))
    return prefix[tags[-1].start() :] if tags and tags[-1]["opening"] else ""


def own_words(completion: str, reply_prefix: str) -> str:
    """What the model itself wrote outside its reasoning."""
    return without_reasoning(left_open(reply_prefix) + completion)
