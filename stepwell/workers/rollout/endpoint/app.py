"""The ASGI application: whose call it is, how large it may be, and how it is refused."""

import asyncio
import logging
import re
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stepwell.workers.rollout.endpoint.fields import BadField, load_object
from stepwell.workers.rollout.endpoint.routes import Routes, json_response
from stepwell.workers.rollout.endpoint.session import Refused

# Anthropic's clients add /v1 to the base URL and OpenAI's do not, and either may be given either form of it.
_VERSION = re.compile("^(/v1){1,2}")
_POSTS = {
    "/chat/completions": Routes.chat_completions,
    "/responses": Routes.responses,
    "/messages": Routes.messages,
    "/messages/count_tokens": Routes.count_tokens,
}
_ANTHROPIC_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class _Rejected(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class App:
    def __init__(self, model: str, max_request_mib: float) -> None:
        self.episodes: dict[str, Routes] = {}
        """By token."""
        self.calls: set[asyncio.Task[Any]] = set()
        """Those not yet answered. The server never cancels one because its client left."""
        self._model = model
        self._max_request_mib = max_request_mib

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = _VERSION.sub("", scope["path"]).rstrip("/")
        is_anthropic = path.startswith("/messages") or (path not in _POSTS and "anthropic-version" in request.headers)
        task = asyncio.current_task()
        assert task is not None
        self.calls.add(task)
        try:
            response = await self._answer(request, path, is_anthropic)
        except ClientDisconnect:
            return
        except _Rejected as error:
            response = _error(is_anthropic, error.status, error.code, str(error))
        except Refused as error:
            field = error.path if isinstance(error, BadField) else ""
            response = _error(is_anthropic, 400, error.code, str(error), field)
        except asyncio.CancelledError:
            response = _error(is_anthropic, 503, "episode_ended", "The episode ended before the reply was complete.")
        except Exception as error:
            logging.getLogger(__name__).exception("The endpoint failed to answer a call to %s.", path)
            response = _error(is_anthropic, 500, "server_error", f"stepwell failed with {type(error).__name__}.")
        finally:
            self.calls.discard(task)
        await response(scope, receive, send)

    async def _answer(self, request: Request, path: str, is_anthropic: bool) -> Response:
        self._authenticate(request)
        if (request.method, path) == ("GET", "/models"):
            return _models(self._model, is_anthropic)
        if request.method != "POST" or path not in _POSTS:
            routes = ", ".join(f"POST /v1{route}" for route in _POSTS)
            raise _Rejected(404, "unknown_url", f"There is no such route. There are: {routes}, GET /v1/models.")
        body = load_object(await self._read_body(request))
        is_retry = request.headers.get("x-stainless-retry-count", "").lstrip("0").isdecimal()
        # The episode may have ended while the body arrived.
        return await _POSTS[path](self._authenticate(request), body, is_retry)

    def _authenticate(self, request: Request) -> Routes:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        for token in (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
            if token in self.episodes:
                return self.episodes[token]
        remedy = "Send the `api_key` that the agent was given, as `Authorization: Bearer` or `x-api-key`."
        raise _Rejected(401, "invalid_api_key", f"The API key is not that of a running episode. {remedy}")

    async def _read_body(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refused("`Content-Encoding` is not supported. Send the body uncompressed.")
        self._check_size(float(request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            self._check_size(len(body) + len(chunk))
            body += chunk
        return bytes(body)

    def _check_size(self, size: float) -> None:
        if size > self._max_request_mib * 2**20:
            problem = f"The request is larger than {self._max_request_mib:g} MiB."
            raise _Rejected(413, "request_too_large", f"{problem} Send less, or raise env.endpoint.max_request_mib.")


def _models(model: str, is_anthropic: bool) -> Response:
    if not is_anthropic:
        entry = {"id": model, "object": "model", "created": 0, "owned_by": "stepwell"}
        return json_response({"object": "list", "data": [entry]})
    entry = {"id": model, "type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z"}
    page = {"has_more": False, "first_id": model, "last_id": model}
    return json_response({"data": [entry | {"lifecycle": "active"}]} | page)


def _error(is_anthropic: bool, status: int, code: str, message: str, field: str = "") -> Response:
    content: dict[str, Any]
    if is_anthropic:
        kind = _ANTHROPIC_ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
        content = {"type": "error", "error": {"type": kind, "message": message, "code": code}}
    else:
        kind = "invalid_request_error" if status < 500 else "server_error"
        content = {"error": {"type": kind, "message": message, "code": code, "param": field or None}}
    return json_response(content, status, {"x-should-retry": "false"})
