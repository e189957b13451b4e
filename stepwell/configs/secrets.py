"""Keeps tokens and passwords out of everything that is stored or shown."""

import re
from typing import Any

MASK = "***"
_PASSWORD = re.compile(
    r"(?i)(^|[_.-])(pass(word|wd|phrase)?|pwd|secret|credentials?|auth(orization)?|(api|access|secret|private)[_-]?key)$"
)
_TOKEN = re.compile(r"(?i)token$")
_TOKEN_OF_A_MODEL = re.compile(r"(?i)(^|[_.-])(bos|eos|pad|sep|unk|mask|start|stop|end|special|per)[_-]?token$")
_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_IN_QUERY = re.compile(r"(?i)([?&](?:\w*token|\w*key|password|secret|sig(?:nature)?)=)[^&\s]+")


def redact(value: Any, mask: str = MASK) -> Any:
    """Masks values under secret-sounding keys, and credentials inside addresses."""
    if isinstance(value, dict):
        # The system prompt is training text. A resumed run must get it back as it was.
        return {
            key: item if key == "system_prompt" else mask if _is_secret(str(key), item) else redact(item, mask)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item, mask) for item in value]
    if isinstance(value, str):
        return _IN_QUERY.sub(rf"\g<1>{mask}", _IN_ADDRESS.sub(mask, value))
    return value


def redact_overrides(text: str) -> str:
    """Masks the secrets in lines of key=value."""
    pairs = (line.partition("=") for line in text.splitlines())
    return "\n".join(key + sign + (MASK if _is_secret(key.strip(), value) else value) for key, sign, value in pairs)


def is_masked(value: Any) -> bool:
    """Whether a mask stands where a secret would."""
    return repr(value).count(MASK) > repr(redact(value, "")).count(MASK)


def _is_secret(key: str, value: Any) -> bool:
    if _PASSWORD.search(key):
        return isinstance(value, str | int) and not isinstance(value, bool)
    return isinstance(value, str) and bool(_TOKEN.search(key)) and not _TOKEN_OF_A_MODEL.search(key)
