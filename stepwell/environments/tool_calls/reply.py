"""A reply, split into its reasoning, its text and its tool calls. Importing this needs only the standard library."""

import hashlib
import string
from dataclasses import dataclass, field
from typing import Any

MALFORMED_NAME = "malformed_call"
_ID_LETTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    error: str | None = None
    """For a malformed call, the result to give the model."""
    text: str = field(default="", compare=False)
    """For a malformed call, what the model wrote."""


@dataclass(frozen=True)
class ParsedReply:
    content: str
    """The text outside reasoning and calls."""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def message(self, seed: int, with_malformed: bool = False) -> dict[str, Any]:
        """The assistant's message. A malformed call stays in its content, even if it is listed too."""
        listed = [
            {
                "id": call_id(seed, position),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for position, call in enumerate(self.calls)
            if with_malformed or call.error is None
        ]
        content = "\n".join(filter(None, [self.content, *(call.text for call in self.calls)]))
        optional = {"reasoning_content": self.reasoning, "tool_calls": listed}
        return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}


def call_id(seed: int | str, position: int) -> str:
    digest = hashlib.sha256(f"{seed}:{position}".encode()).digest()
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest[:_ID_LENGTH])
