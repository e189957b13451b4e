"""A call to the model, whichever wire format it came in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from stepwell.environments.messages import Messages


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages
    """In the form that `stepwell.environments.messages` describes."""
    tools: Sequence[dict[str, Any]] = ()
    """Each is `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    is_retry: bool = False
    """The client says that it has sent this before."""


@dataclass(frozen=True)
class ChatReply:
    id: str
    """Letters and digits, derived from the call's seed. Ids on the wire are made from it, and never drawn."""
    message: dict[str, Any]
    """The assistant's message. Its `content` ends before `stop_string`."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    """The one of the request's `stop` that ended the reply."""
    prompt_tokens: int
    completion_tokens: int


class Refused(Exception):
    """A call that the client must not send again. It gets status 400 and this message."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class Session(Protocol):
    """An episode, as the endpoint sees it. Both methods may raise `Refused`."""

    async def chat(self, request: ChatRequest) -> ChatReply: ...

    def count_tokens(self, request: ChatRequest) -> int: ...
