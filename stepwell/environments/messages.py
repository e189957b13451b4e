"""Chat messages, in the one form that the rest of stepwell handles: each with text as its `content`.

The form is transformers'. Roles are `system`, `user`, `assistant` and `tool`. An assistant's message may have
`reasoning_content`, and `tool_calls`, each `{"id", "type": "function", "function": {"name", "arguments"}}` with the
arguments as a dictionary. A tool's message may have `tool_call_id` and `name`.
"""

from typing import Any

from stepwell.environments.cells import BadRow

Messages = list[dict[str, Any]]


def as_messages(value: Any) -> Messages | None:
    """None if `value` is no list of messages. Content given as text parts is joined, as chat templates do."""
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        return None
    return [m if isinstance(m["content"], str) else m | {"content": join_parts(m["content"])} for m in value]


def join_parts(parts: list[Any]) -> str:
    return "".join(map(_text, parts))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str | list)


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in ("text", "input_text", "output_text", None) and isinstance(part.get("text"), str):
        return str(part["text"])
    found = "without `text`" if kind in ("text", None) else f"of type {kind!r:.40}"
    raise BadRow(f'a message has a part {found}. Only text is supported: {{"type": "text", "text": "..."}}.')
