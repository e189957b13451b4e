"""Spares Prefect's server work at its start that has no setting. Only for a process that makes one application."""

from collections.abc import Callable
from typing import Any

from prefect.server.utilities import server
from prefect.settings import Settings
from starlette.routing import compile_path


class _LazyRoute(server.PrefectAPIRoute):
    """Builds its validators when it is first used. FastAPI would build each of 200 routes twice, and a run uses 15."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        # Enough to match a request, and for a router to copy the route: FastAPI keeps each option under its own name.
        vars(self).update(options, path=path, endpoint=endpoint, _options=options)
        self.name = options["name"] or endpoint.__name__
        self.methods = {method.upper() for method in options["methods"] or ["GET"]}
        self.path_regex, self.path_format, self.param_convertors = compile_path(path)

    def __getattr__(self, name: str) -> Any:
        if options := vars(self).pop("_options", None):
            super().__init__(self.path, self.endpoint, **options)
        return object.__getattribute__(self, name)


def take_shortcuts() -> None:
    """Call this before Prefect's routers are imported."""
    server.PrefectAPIRoute = _LazyRoute  # type: ignore[misc]
    # The key of Prefect's caches of applications. It serializes all settings many times over.
    Settings.hash_key = lambda self: str(id(self))  # type: ignore[method-assign]
