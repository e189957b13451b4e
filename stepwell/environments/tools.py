"""Plain Python functions that a model may call."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter

from stepwell.environments.awaiting import settle
from stepwell.errors import BadInput


class ToolResult(NamedTuple):
    text: str
    is_error: bool = False


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._tools: dict[str, TypeAdapter[Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        """The tools' JSON schemas for the chat template, from each function's name, annotations and docstring."""
        for function in functions:
            name = getattr(function, "__name__", type(function).__name__)
            try:
                adapter: TypeAdapter[Any] = TypeAdapter(function)  # type: ignore[arg-type]
                parameters = adapter.json_schema()
            except PydanticUserError:
                raise BadInput(f"env.tools: {name} must be a function whose arguments are JSON values.") from None
            if name in self._tools:
                raise BadInput(f"env.tools: two tools are named {name}. Rename one.")
            for each in parameters.get("properties", {}).values():
                each.pop("title", None)
            self._tools[name] = adapter
            described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
            self.schemas.append({"type": "function", "function": described})

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """A call that fails gets its error as its result, for the model to learn from."""
        try:
            result = await settle(self._tools[name].validate_python(arguments))
            return ToolResult(
                result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)
            )
        except (Exception, SystemExit) as error:
            message = str(error).partition("For further information")[0].strip()
            return ToolResult(f"Error: {type(error).__name__}: {message}", is_error=True)


def join_tools(own: list[dict[str, Any]], of_servers: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    if shared := {tool["function"]["name"] for tool in own} & {tool["function"]["name"] for tool in of_servers}:
        raise BadInput(f"env.tools and env.mcp_servers both have a tool named {min(shared)}. Rename or leave out one.")
    return [*own, *of_servers]
