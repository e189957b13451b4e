"""`completion` is what the agent returned, and `turns` the conversation that led to it."""

import re


def correct(completion: str, answer: str) -> float:
    """The reply holds one number, the right one."""
    return float(re.findall(r"\d+", completion) == [answer])


def looked_up(turns: list[dict], person: str) -> float:
    """Credit for the first half of the job, so that a group with no right answer still has a signal."""
    return float(any(turn["role"] == "user" and turn["content"].startswith(f"{person}:") for turn in turns))
