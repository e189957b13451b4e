"""Checks the host, origin and password of requests to our servers. A flow's parameters can name code to run."""

import base64
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

LOOPBACK = ("127.0.0.1", "localhost", "::1")

App = Callable[[Any, Any, Any], Awaitable[None]]


@dataclass(frozen=True)
class Guard:
    """ASGI middleware. CORS is not enough: it doesn't stop a form post, a websocket or DNS rebinding."""

    app: App
    loopback_only: bool
    auth: str | None
    """`user:password`, for a server that can't check it itself."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refusal = self._refusal(dict(scope["headers"])) if scope["type"] != "lifespan" else None
        if refusal is None:
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            status, reason = refusal
            headers = [(b"content-type", b"text/plain"), (b"www-authenticate", b'Basic realm="stepwell"')]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": reason})

    def _refusal(self, headers: dict[bytes, bytes]) -> tuple[int, bytes] | None:
        host, origin = headers.get(b"host", b"").decode("latin-1"), headers.get(b"origin")
        if self.loopback_only and urlsplit(f"//{host}").hostname not in LOOPBACK:
            return 403, b"This server answers only as localhost."
        is_foreign = origin is not None and urlsplit(origin.decode("latin-1")).netloc != host
        # A link from another page is fine. Being framed by it, or fetched by it, is not.
        is_embedded = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site") and (
            headers.get(b"sec-fetch-dest") != b"document"
        )
        if is_foreign or is_embedded:
            return 403, b"Other web pages may not call this server."
        expected = b"Basic " + base64.b64encode((self.auth or "").encode())
        if self.auth and not secrets.compare_digest(headers.get(b"authorization", b""), expected):
            return 401, b"Sign in with the user and password of STEPWELL_AUTH."
        return None
