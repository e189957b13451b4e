"""Plain Python functions that a model may call."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from stepwell.environments.functions import run_sync
from stepwell.errors import BadInput

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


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

    def answer(self, reply: str) -> list[str]:
        """The result of each call in the reply. A call that fails gets its error, for the model to learn from."""
        is_bare = reply.lstrip().startswith('{"name"')  # as Llama writes a call
        calls = _CALL.findall(reply) or [reply] * is_bare
        return [self._call(text) for text in calls if self._tools]

    def _call(self, text: str) -> str:
        try:
            call = json.loads(text)
            name, arguments = str(call["name"]), call.get("arguments", call.get("parameters", {}))
            arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
        except (ValueError, TypeError, KeyError, RecursionError):
            return 'Error: a call is JSON, such as {"name": "...", "arguments": {...}}.'
        if name not in self._tools:
            return f"Error: there is no such tool. There are: {', '.join(self._tools)}."
        try:
            result = run_sync(self._tools[name].validate_python(arguments))
            return result if isinstance(result, str) else json.dumps(result, default=str)
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {str(error).partition('For further information')[0].strip()}"
