"""A sweep's overrides: `key=a,b,c` stands for three."""

import itertools
import math
from collections.abc import Sequence

from stepwell.errors import BadInput

MAX_TRIALS = 128
"""Each trial's recipe is a parameter of the sweep's flow run, and Prefect limits those to 512 KiB."""


def expand(overrides: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """For every combination: all its overrides, and those among them that vary."""
    axes = []
    for override in overrides:
        key, equals, text = override.partition("=")
        values = _split(text)
        if len(values) > 1 and (not all(values) or len(set(values)) < len(values)):
            raise BadInput(f"{override!r} has an empty or a repeated value. Write key=a,b,c without spaces.")
        axes.append([f"{key}{equals}{value}" for value in values])
    if (count := math.prod(map(len, axes))) == 1:
        raise BadInput("nothing varies. Give a key several values, such as policy.optimizer.lr=1e-5,2e-5.")
    if count > MAX_TRIALS:
        raise BadInput(f"that makes {count} runs, and a sweep holds at most {MAX_TRIALS}. Split it.")
    return [
        (list(choice), [each for each, axis in zip(choice, axes, strict=True) if len(axis) > 1])
        for choice in itertools.product(*axes)
    ]


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    values, depth, quote = [""], 0, None
    for character in text:
        if quote:
            quote = None if character == quote else quote
        elif character in "'\"" and (depth or not values[-1]):
            quote = character
        elif character == "," and depth == 0:
            values.append("")
            continue
        else:
            depth += (character in "[{") - (character in "]}")
        values[-1] += character
    return values
