"""What happened in each episode, for people to read. It holds timings, so no batch or result depends on it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, JsonValue

from stepwell.environments.sources import Split
from stepwell.records import files

Ending = Literal["done", "max_turns", "length", "timeout", "error", "crash"]
FAILURES: tuple[Ending, ...] = ("timeout", "error", "crash")
"""The endings that make an episode unscorable."""


class Span(BaseModel, frozen=True):
    """One call: of the model, of a tool, or of the environment's `step`. Long text is cut."""

    kind: Literal["reply", "tool", "environment"]
    name: str
    start_s: float
    """Counted from the episode's start."""
    seconds: float
    input: JsonValue
    """The messages that are new to the model, a tool's arguments, or the reply that the environment got."""
    output: JsonValue
    """The model's message with its `tool_calls`, a tool's result, or the environment's observation and reward."""
    is_error: bool = False
    tokens: dict[str, int] = {}
    """For a reply: `prompt`, `completion`, and how many of the prompt's were `computed` and not found in the cache."""


class EpisodeTrace(BaseModel, frozen=True):
    episode: int
    """Its number within the step or the validation, as in its rows' tag `episode`."""
    group: int
    started: float
    """In seconds since the epoch."""
    seconds: float
    ending: Ending
    detail: str = ""
    """More on why it ended, such as the agent's traceback."""
    rows: int
    """How many rows it gave for training: none if the model never replied, several if its history forked."""
    spans: list[Span]


def episodes_folder(run_folder: Path, split: Split, step: int) -> Path:
    return run_folder / "episodes" / f"{split}-{step:06d}"


def write_traces(folder: Path, first_group: int, traces: Iterable[EpisodeTrace]) -> None:
    """A file for each draw of prompts. `folder` is an `episodes_folder`."""
    lines = "".join(trace.model_dump_json() + "\n" for trace in traces)
    files.replace(folder / f"traces-{first_group:06d}.jsonl", lines.encode())
