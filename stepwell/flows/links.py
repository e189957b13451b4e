"""Where a browser finds the two UIs. For the embedded ones, that is where `stepwell up` is or would be."""

import os
import re

from prefect.settings import get_current_settings

from stepwell.flows.home import MLFLOW_PORT, PREFECT_PORT, running_servers


def prefect_ui() -> str:
    """Prefect's `ui_url`: `prefect_client` sets it for our server, and for the user's Prefect derives a default."""
    return _without_credentials(get_current_settings().ui_url or embedded_prefect_ui())


def embedded_prefect_ui() -> str:
    return running_servers().prefect or f"http://127.0.0.1:{PREFECT_PORT}"


def mlflow_ui() -> str | None:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return _without_credentials(uri) if uri.startswith(("http://", "https://")) else None
    return running_servers().mlflow or f"http://127.0.0.1:{MLFLOW_PORT}"


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0].rstrip("/")
