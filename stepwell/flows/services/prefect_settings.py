"""The server that the user's Prefect settings name. Prefect resolves them, and is imported only if there are any."""

import os
import ssl
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from pydantic import ValidationError

from stepwell.configs.secrets import redact
from stepwell.errors import BadInput
from stepwell.flows.home import home

_EMBEDDED_HINT = "To use the embedded server instead, set PREFECT_API_URL to nothing: `PREFECT_API_URL= stepwell ...`."
_SET_BY_STEPWELL = (
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY",
    "PREFECT_HOME",
    "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE",
    "PREFECT_SERVER_ANALYTICS_ENABLED",
)


@dataclass(frozen=True)
class ConfiguredServer:
    url: str
    source: str
    """Where the address is set, such as "the environment"."""


def configured_server() -> ConfiguredServer | None:
    if "prefect" not in sys.modules:  # then this process is ours
        # Otherwise a background thread that outlives our settings starts an ephemeral server of Prefect's own.
        os.environ["PREFECT_SERVER_ALLOW_EPHEMERAL_MODE"] = "false"
        if not _may_have_settings():
            os.environ.setdefault("PREFECT_HOME", str(home("prefect")))  # or Prefect creates ~/.prefect
            return None
    with _explaining_bad_settings():
        from prefect.settings import get_current_settings, load_profiles

        settings, profiles = get_current_settings(), load_profiles()
    # Prefect would fall back to its default profile, and so the runs to the embedded server.
    url, profile = os.environ.get("PREFECT_API_URL"), os.environ.get("PREFECT_PROFILE") or profiles.active_name
    if url is None and profile and profile not in profiles.names:
        chooser = "PREFECT_PROFILE" if os.environ.get("PREFECT_PROFILE") else "its `active` key"
        raise BadInput(
            f"{settings.profiles_path} has no Prefect profile {profile!r}, which {chooser} names. "
            f"Choose one of {', '.join(sorted(profiles.names))}. {_EMBEDDED_HINT}"
        )
    url = settings.api.url if url is None else url  # a program may set the variable after Prefect has read it
    return ConfiguredServer(url.rstrip("/"), _source_of("url", url)) if url else None


def check(server: ConfiguredServer) -> None:
    """Raises `BadInput` unless Prefect's client can make a request there that needs the credentials."""
    from prefect import get_client
    from prefect.settings import temporary_settings

    try:
        with (
            temporary_settings({"api.url": server.url, "client.max_retries": 1}) as settings,
            get_client({"timeout": httpx.Timeout(20, connect=5)}, sync_client=True) as client,
        ):
            client.read_flows(limit=1)
            if settings.client.server_version_check_enabled:
                client.raise_for_api_version_mismatch()
    except (httpx.HTTPError, httpx.InvalidURL, OSError, RuntimeError, ValueError) as error:
        problem, remedy = _diagnose(error, redact(server.url))
        raise BadInput(
            f"{problem} That address is PREFECT_API_URL in {server.source}. {remedy} {_EMBEDDED_HINT}"
        ) from None


def _diagnose(error: Exception, url: str) -> tuple[str, str]:
    """The problem and its remedy. No error's own text is shown where it could quote a header."""
    from prefect.settings import get_current_settings

    api = get_current_settings().api
    if isinstance(error, RuntimeError):
        return f"Prefect at {url} can't be used. {redact(str(error)).rstrip('.')}.", "Use a server of Prefect 3."
    if isinstance(error, OSError):  # httpx wraps those of the network
        source = _source_of("ssl_cert_file", api.ssl_cert_file, otherwise="the environment (as SSL_CERT_FILE)")
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        return (
            f"can't read {api.ssl_cert_file}, the certificates to trust for Prefect at {url}: {cause}.",
            f"Correct PREFECT_API_SSL_CERT_FILE in {source}.",
        )
    if untrusted := next((each for each in _causes(error) if isinstance(each, ssl.SSLCertVerificationError)), None):
        return (
            f"the certificate of Prefect at {url} is not trusted: {untrusted.verify_message.rstrip('.')}.",
            "Name the file of its issuer: `prefect config set PREFECT_API_SSL_CERT_FILE=FILE`.",
        )
    if isinstance(error, httpx.LocalProtocolError | UnicodeEncodeError):
        return (
            f"the credentials for Prefect at {url} have a character that a header can't hold, such as a line break.",
            "Correct PREFECT_API_KEY or PREFECT_CLIENT_CUSTOM_HEADERS.",
        )
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else 0
    if status in (401, 403):
        field, secret = ("auth_string", api.auth_string) if api.auth_string else ("key", api.key)
        problem = f"asks for credentials (status {status})"
        if secret:
            source = _source_of(field, secret.get_secret_value())
            problem = f"refuses the PREFECT_API_{field.upper()} in {source} (status {status})"
        return (
            f"Prefect at {url} {problem}.",
            "Run `prefect cloud login`, or for a server of your own "
            "`prefect config set PREFECT_API_AUTH_STRING=user:password`. "
            "A gateway in front of it may need PREFECT_CLIENT_CUSTOM_HEADERS.",
        )
    if isinstance(error, httpx.TransportError) or status >= 500:
        cause = f"status {status}" if status else redact(str(error)).rstrip(".")
        return f"no Prefect server answers at {url} ({cause}).", "Start the server, or correct the address."
    return (
        f"{url} is not the address of a Prefect API{f' (status {status})' if status else ''}.",
        "Correct it: a server's ends in /api.",
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _source_of(field: str, value: object, otherwise: str = "this program's Prefect settings") -> str:
    """Asks Prefect's sources of `api.FIELD`, in its order, which of them holds `value`."""
    from prefect.context import get_settings_context
    from prefect.settings import sources
    from prefect.settings.models.api import APISettings

    profile = sources.ProfileSettingsTomlLoader(APISettings)
    places: dict[str, Any] = {
        "the environment": sources.EnvFilterSettingsSource(APISettings),
        str(Path(".env").absolute()): sources.FilteredDotEnvSettingsSource(APISettings),
        str(Path("prefect.toml").absolute()): sources.PrefectTomlConfigSettingsSource(APISettings),
        str(Path("pyproject.toml").absolute()): sources.PyprojectTomlConfigSettingsSource(APISettings),
        f"the profile {get_settings_context().profile.name!r} of {profile.profiles_path}": profile,
    }
    return next((place for place, read in places.items() if read().get(field) == value), otherwise)


def _may_have_settings() -> bool:
    """False only if none of Prefect's sources says anything. It spares a slow import before our server starts."""
    names = {name.upper() for name, value in os.environ.items() if value} - set(_SET_BY_STEPWELL)
    if any(name.startswith("PREFECT_") for name in names) or _profiles_file().exists() or Path("prefect.toml").exists():
        return True
    try:
        return "prefect_" in _text_of(".env").lower() or (
            "prefect" in tomllib.loads(_text_of("pyproject.toml")).get("tool", {})
        )
    except (OSError, ValueError):  # which Prefect will stumble over too
        return True


def _profiles_file() -> Path:
    folder = Path(os.environ.get("PREFECT_HOME") or "~/.prefect")
    return Path(os.environ.get("PREFECT_PROFILES_PATH") or folder / "profiles.toml").expanduser()


def _text_of(name: str | Path) -> str:
    return Path(name).read_text(encoding="utf-8") if Path(name).is_file() else ""


@contextmanager
def _explaining_bad_settings() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, (error.title, *first["loc"])))
        raise BadInput(
            f"Prefect refuses its setting {key}: {first['msg']}. Correct it in the environment, .env, prefect.toml, "
            f"pyproject.toml or {_profiles_file()}."
        ) from None
    except (OSError, ValueError) as error:  # Prefect's own error seldom names the file
        for file in (Path(".env"), Path("prefect.toml"), Path("pyproject.toml"), _profiles_file()):
            try:
                tomllib.loads(_text_of(file)) if file.suffix else _text_of(file)
            except (OSError, ValueError) as cause:
                raise BadInput(f"Prefect can't read its settings in {file.absolute()}: {cause}. Correct it.") from None
        raise BadInput(f"Prefect can't read its settings: {redact(str(error))}. Correct them.") from None
