"""What the episode worker and a runner tell each other.

A call is `(number, method of EpisodeCode, arguments)`. With no method it cancels an async call.
A plain one gets the signal `INTERRUPT`.
"""

import signal
from typing import Any, NamedTuple

from stepwell.errors import StepwellError

INTERRUPT = signal.SIGUSR2


class Loaded(NamedTuple):
    """A runner's first result, under the number 0."""

    tools: list[dict[str, Any]]
    is_async: bool


class Answer(NamedTuple):
    number: int
    result: Any = None
    error: StepwellError | None = None
    ended_by: str | None = None
    """What cut the call short, if it neither returned nor raised an ordinary exception."""
