"""Keeps tokens and passwords out of everything that is stored or shown."""

import re
from itertools import pairwise
from typing import Any

MASK = "***"
_PASSWORD = re.compile(
    r"(?i)(^|[_.-])(pass(word|wd|phrase)?|pwd|secret|credentials?|auth(orization)?|(api|access|secret|private)[_-]?key)$"
)
_TOKEN = re.compile(r"(?i)token$")
_TOKEN_OF_A_MODEL = re.compile(r"(?i)(^|[_.-])(bos|eos|pad|sep|unk|mask|start|stop|end|special|per)[_-]?token$")
_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_IN_QUERY = re.compile(r"(?i)([?&](?:\w*token|\w*key|password|secret|sig(?:nature)?)=)[^&\s]+")
# Wider than the patterns above, which can't change: the digests of stored runs depend on what they mask.
_VARIABLE = re.compile(r"(?i)(?<![a-z])(\w*key|pat|dsn|cookie|bearer|secrets?|credentials?)(?![a-z])")
_NAME = re.compile(r"[\w-]+")
_COMMAND_OVERRIDE = re.compile(r"\s*\+*env(\.mcp_servers(\.[\w-]+)?|\.agent_command|(?=\s*=))")


def redact(value: Any, mask: str = MASK) -> Any:
    """Masks values under secret-sounding keys, and credentials inside addresses."""
    if isinstance(value, dict):
        return {key: _redact_entry(str(key), item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, mask) for item in value]
    if isinstance(value, str):
        return _IN_QUERY.sub(rf"\g<1>{mask}", _IN_ADDRESS.sub(mask, value))
    return value


def _redact_entry(key: str, value: Any, mask: str) -> Any:
    if key == "system_prompt":  # training text, which a resumed run must get back as it was
        return value
    if key == "agent_command":
        return _redact_command(value, mask)
    if key == "mcp_servers" and isinstance(value, dict):
        return {name: _redact_server(server, mask) for name, server in value.items()}
    return mask if _is_secret(key, value) else redact(value, mask)


def _redact_server(server: Any, mask: str) -> Any:
    """Every header is masked, since a credential's may have any name."""
    masked = redact(server, mask)
    if isinstance(masked, dict):
        if isinstance(masked.get("headers"), dict):
            masked["headers"] = dict.fromkeys(masked["headers"], mask)
        if isinstance(masked.get("env"), dict):
            masked["env"] |= {name: mask for name in masked["env"] if _VARIABLE.search(str(name))}
        if "command" in masked:
            masked["command"] = _redact_command(server["command"], mask)
    return masked


def _redact_command(command: Any, mask: str) -> Any:
    """Masks the value in `--api-key VALUE`, `--api-key=VALUE`, `API_KEY=VALUE` and `Authorization: VALUE`."""
    if isinstance(command, str):
        return mask if _redact_command(command.split(), MASK) != command.split() else command
    if not isinstance(command, list):
        return command
    words = []
    for before, word in pairwise(["", *command]):
        named = re.match(r"([\w-]+)(=|: ?)", str(word))
        if named and _is_secret(named[1], ""):
            words.append(named[0] + mask)
        elif re.fullmatch(r"--[\w-]+", str(before)) and _is_secret(before, "") and not str(word).startswith("-"):
            words.append(mask)
        else:
            words.append(redact(word, mask))
    return words


def redact_overrides(text: str) -> str:
    """Masks the secrets in lines of key=value."""
    pairs = (line.partition("=") for line in text.splitlines())
    return "\n".join(key + sign + (MASK if _overrides_a_secret(key, value) else value) for key, sign, value in pairs)


def _overrides_a_secret(key: str, value: str) -> bool:
    """A command or a server may be given whole, with a secret somewhere inside."""
    start = _COMMAND_OVERRIDE.match(line := f"{key}={value}")
    names = _NAME.findall(line, start.end()) if start else []
    return _is_secret(key.strip(), value) or any(
        name == "headers" or _is_secret(name, "") or _VARIABLE.search(name) for name in names
    )


def is_masked(value: Any) -> bool:
    """Whether a mask stands where a secret would."""
    return repr(value).count(MASK) > repr(redact(value, "")).count(MASK)


def _is_secret(key: str, value: Any) -> bool:
    if _PASSWORD.search(key):
        return isinstance(value, str | int) and not isinstance(value, bool)
    return isinstance(value, str) and bool(_TOKEN.search(key)) and not _TOKEN_OF_A_MODEL.search(key)
