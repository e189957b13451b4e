"""Chooses among a dataset's configs and splits, on the hub and in a folder alike."""

from collections.abc import Collection

from stepwell.errors import BadInput

SPLIT_NAMES = {"train": ("train",), "validation": ("validation", "valid", "val", "dev", "test")}
"""The names that each split may have, in order of preference."""


def choose_split(splits: Collection[str], named: str | None, use: str, source: str, key: str) -> str:
    """`source` is written as NAME:CONFIG. The split with an empty name is all of a dataset that is not divided."""
    wanted = (named,) if named else ("", *SPLIT_NAMES[use])
    if (chosen := next((name for name in wanted if name in splits), None)) is not None:
        return chosen
    if not (names := ", ".join(filter(None, splits))):
        raise BadInput(f"{key}: {source.rstrip(':')} is not divided into splits. Leave :{named} out.")
    raise BadInput(
        f"{key}: {source.rstrip(':')} has no {named or use} split, only {names}. Name one as {key}={source}:SPLIT."
    )


def has_held_out(splits: Collection[str]) -> bool:
    return "" not in splits and any(name in splits for name in SPLIT_NAMES["validation"])


def needs_config(configs: list[str], named: str | None, source: str, key: str) -> str:
    problem = f"has no config {named!r}, only" if named else f"has {len(configs)} configs:"
    return f"{problem} {', '.join(configs):.3000}. Name one as {key}={source}:{configs[0]}"
