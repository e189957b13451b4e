"""Reward functions. Name the arguments that you need: completion, prompt, answer, finish_reason or any column."""

import re


def correct(completion: str, answer: str, finish_reason: str) -> float:
    """1 if the reply ends by itself and its only number is the answer."""
    return float(finish_reason == "stop" and re.findall(r"\d+", completion) == [_digits(answer)])


def close(completion: str, answer: str) -> float:
    """Credit for giving one number early. GRPO learns only from replies that score differently."""
    before, *numbers_and_text = re.split(r"(\d+)", completion)
    if len(numbers_and_text) != 2:
        return 0.0
    earliness = min(1.0, 3 / (1 + len(before.split())))
    return earliness * (1.0 if numbers_and_text[0] == _digits(answer) else 0.5)


def _digits(answer: str) -> str:
    """An answer arrives as it was saved, and a spreadsheet may save 12 as 12.0, 12,00 or 1.2E+01."""
    try:
        return f"{float(re.sub(r',(?=[0-9]{1,2}(E|$))', '.', answer)):.15g}"
    except ValueError:
        return answer
