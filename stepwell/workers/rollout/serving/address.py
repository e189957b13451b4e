"""Where a generator takes requests. The driver passes this on, so it imports nothing heavy."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GeneratorAddress:
    host: str
    port: int
    token: bytes = field(repr=False)
