"""Reward functions. Name the arguments that you need: completion, prompt, answer, finish_reason or any column."""

import re


def correct(completion: str, answer: str, finish_reason: str) -> float:
    """1 if the reply ends by itself and its only number is the answer."""
    return float(finish_reason == "stop" and re.findall(r"\d+", completion) == [answer])


def close(completion: str, answer: str) -> float:
    """Credit for giving one number early. GRPO learns only from replies that score differently."""
    before, *numbers_and_text = re.split(r"(\d+)", completion)
    if len(numbers_and_text) != 2:
        return 0.0
    earliness = min(1.0, 3 / (1 + len(before.split())))
    return earliness * (1.0 if numbers_and_text[0] == answer else 0.5)
