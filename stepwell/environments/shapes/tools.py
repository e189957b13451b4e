"""Reads a row's tools and tool calls, in the spellings that datasets use."""

from typing import Any

from stepwell.environments.cells import BadRow, Struct, parse_cell


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Schemas in OpenAI's form."""
    return [_schema(_parsed(tool)) for tool in _items(value)]


def read_calls(value: Any, is_padded: bool) -> list[dict[str, Any]]:
    """`is_padded` says that the row went through Arrow, even if it is now JSON."""
    return [_call(_parsed(call), is_padded and not isinstance(value, str)) for call in _items(value)]


def _schema(tool: Any) -> dict[str, Any]:
    function = _function(tool, "a tool", "parameters")
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    schema = {key: _without_padding(value) for key, value in renamed.items() if value is not None and key != "type"}
    if "parameters" in schema:
        schema["parameters"] = _map(schema["parameters"], f"the parameters of the tool {function['name']!r:.60}")
    return {"type": "function", "function": schema}


def _call(call: Any, is_padded: bool) -> dict[str, Any]:
    function = _function(call, "a tool call", "arguments")
    given: Any = next(
        (function[key] for key in ("arguments", "parameters", "args") if function.get(key) is not None), {}
    )
    arguments = _map(_without_nulls(given, is_padded), f"the arguments of the call to {function['name']!r:.60}")
    named = {"id": str(call["id"])} if call.get("id") not in (None, "") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(item: Any, what: str, field: str) -> dict[str, Any]:
    function = _parsed(item.get("function")) or item if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise BadRow(f'{what} has no name: {item!r:.80}. Write it as {{"name": "...", "{field}": {{...}}}}.')
    return function


def _map(value: Any, what: str) -> dict[str, Any]:
    try:
        found = _parsed(value)
    except BadRow:
        found = value
    if not isinstance(found, dict | None):
        raise BadRow(f"{what} are {value!r:.60}. They must be a JSON object, or the text of one.")
    return found or {}


def _items(value: Any) -> list[Any]:
    value = _parsed(value)
    return value if isinstance(value, list) else [value] if value else []


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip()
    return parse_cell(text) if text.startswith(("[", "{")) or text == "null" else text or None


def _without_nulls(value: Any, is_padded: bool) -> Any:
    """A null argument that was written as JSON is the author's own, and stays."""
    if isinstance(value, list):
        return [_without_nulls(item, is_padded) for item in value]
    if not isinstance(value, dict):
        return value
    drops = is_padded or isinstance(value, Struct)
    return {key: _without_nulls(item, is_padded) for key, item in value.items() if not (drops and item is None)}


def _without_padding(value: Any) -> Any:
    """In a JSON schema, null means something only as a `default` or a `const`."""
    if isinstance(value, list):
        return list(map(_without_padding, value))
    if not isinstance(value, dict):
        return value
    may_be_null = () if isinstance(value, Struct) else ("default", "const")
    return {key: _without_padding(item) for key, item in value.items() if item is not None or key in may_be_null}
