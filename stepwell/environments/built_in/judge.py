"""The built-in `judge` reward: a model behind an OpenAI-compatible chat endpoint gives the score."""

import asyncio
import os
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
from pydantic import Field, JsonValue, PrivateAttr, model_validator

from stepwell.configs.secrets import redact
from stepwell.environments.built_in.base import BuiltIn
from stepwell.environments.built_in.timeouts import pause_timeout

_TEMPLATE = """Grade a reply to a question.

<question>{prompt}</question>
<reference>{answer}</reference>
<reply>{completion}</reply>

Does the reply reach the same final answer as the reference? End with "Score: 1" if so, and "Score: 0" if not."""
_FIELD = re.compile(r"\{([A-Za-z_]\w*)\}")
_VALUE = r"(-?\d+(?:\.\d+)?|(?:yes|no|true|false|correct|incorrect)\b)"
_STATED = re.compile(rf"(?i)(?:\b(?:score|verdict|rating)[\"*\s]*(?:[:=>]|is\b)|\[\[)[\"*\s\[]*{_VALUE}")
_BARE = re.compile(rf"(?i)[\s*]*{_VALUE}[\s*.]*")
_WORDS = {"yes": 1.0, "true": 1.0, "correct": 1.0, "no": 0.0, "false": 0.0, "incorrect": 0.0}
_RETRYABLE_STATUSES = (408, 409, 429)


class Judge(BuiltIn):
    """The verdict as a share of `max_score`, or None if it can't be read."""

    url: str = Field(pattern=r"^https?://[^/\s]")
    model: str = Field(min_length=1)
    prompt_template: str = _TEMPLATE
    max_score: float = Field(1, gt=0)
    api_key_env: str = "JUDGE_API_KEY"
    max_concurrency: int = Field(8, ge=1)
    requests_per_minute: float | None = Field(None, gt=0)
    max_retries: int = Field(4, ge=0)
    backoff_s: float = Field(1, ge=0)
    request_timeout_s: float = Field(60, gt=0)
    body: dict[str, JsonValue] = Field(default_factory=lambda: dict[str, JsonValue](temperature=0))

    _client: httpx.AsyncClient = PrivateAttr()
    _semaphore: asyncio.Semaphore = PrivateAttr()
    _rate_lock: asyncio.Lock = PrivateAttr(default_factory=asyncio.Lock)
    _not_before: float = PrivateAttr(0.0)

    @model_validator(mode="after")
    def _prepare(self) -> Self:
        if "completion" not in self.needs:
            raise ValueError("`prompt_template` should have {completion}, or the judge never sees the reply")
        key = os.environ.get(self.api_key_env, "").strip()
        if not key and "api_key_env" in self.model_fields_set:
            raise ValueError("`api_key_env` should name an environment variable that is set")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=self.max_concurrency)
        self._client = httpx.AsyncClient(headers=headers, timeout=self.request_timeout_s, limits=limits)
        self._semaphore = asyncio.Semaphore(self.max_concurrency)
        return self

    @property
    def needs(self) -> list[str]:
        return _FIELD.findall(self.prompt_template)

    async def __call__(self, **sample: Any) -> float | None:
        question = _FIELD.sub(lambda match: _template_value(sample[match[1]]), self.prompt_template)
        with pause_timeout():
            await self._semaphore.acquire()
        try:
            response = await self._post_with_retries(question)
        finally:
            self._semaphore.release()
        try:
            verdict = response.json()["choices"][0]["message"].get("content")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ConnectionError(f"{redact(self.url)} is no chat endpoint: it sent {response.text!r:.200}") from None
        return self._parse_verdict(verdict) if isinstance(verdict, str) else None

    async def _post_with_retries(self, question: str) -> httpx.Response:
        url = httpx.URL(self.url)
        url = url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
        body = {**self.body, "model": self.model, "messages": [{"role": "user", "content": question}]}
        for attempt in range(self.max_retries + 1):
            await asyncio.sleep(self.backoff_s * 2 ** (attempt - 1) if attempt else 0)
            await self._wait_for_rate_limit()
            try:
                response = await self._client.post(url, json=body)
            except httpx.TransportError as error:
                problem = type(error).__name__
                continue
            if response.is_success:
                return response
            problem = f"HTTP {response.status_code}"
            if response.status_code in (401, 403):  # the body may quote the key
                problem += f". Put a valid key in ${self.api_key_env}"
            else:
                problem += f" {response.text!r:.200}"
            if not response.is_server_error and response.status_code not in _RETRYABLE_STATUSES:
                break
            self._not_before = max(self._not_before, time.monotonic() + _retry_after(response))
        raise ConnectionError(f"the judge at {redact(self.url)} failed, in attempt {attempt + 1}: {problem}")

    async def _wait_for_rate_limit(self) -> None:
        """The rate limit and a server's Retry-After hold back all requests. The lock keeps them in order."""
        async with self._rate_lock:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            if self.requests_per_minute:
                self._not_before = time.monotonic() + 60 / self.requests_per_minute

    def _parse_verdict(self, verdict: str) -> float | None:
        values = _STATED.findall(verdict) or ([bare[1]] if (bare := _BARE.fullmatch(verdict)) else [])
        if not values:
            return None
        last = values[-1].lower()
        share = _WORDS[last] if last in _WORDS else float(last) / self.max_score
        return share if 0 <= share <= 1 else None


def _template_value(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value):
        return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in value)
    return str(value)


def _retry_after(response: httpx.Response) -> float:
    """Seconds to wait. The Retry-After header holds seconds or a date."""
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0
