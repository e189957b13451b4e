"""The values in an episode's trace, as plain text."""

import json
from typing import Any


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_messages(value: Any, role: str) -> list[dict[str, Any]]:
    """A message or a list of them. Anything else becomes the content of one message from `role`."""
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict) and "role" in item else {"role": role, "content": item} for item in items]


def text_of(message: dict[str, Any]) -> str:
    """The message's reasoning and content, and a line for each of its tool calls."""
    parts = [message.get(name) for name in ("reasoning_content", "thinking", "content")]
    calls = message.get("tool_calls")
    lines = map(_call, calls) if isinstance(calls, list) else [as_text(calls)] * bool(calls)
    return "\n".join([*(as_text(part) for part in parts if part not in (None, "")), *lines])


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict):
        return f"calls {as_text(function)}"
    return f"calls {function.get('name')}({as_text(function.get('arguments', ''))})"
