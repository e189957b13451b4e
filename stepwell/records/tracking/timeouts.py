"""Short timeouts for MLflow's requests, and long ones for its transfers of files."""

import functools
import os
from typing import Any

_SLOWEST_BYTES_PER_S = 10**6
_LEAST_UPLOAD_S = 120
_UNKNOWN_SIZE_S = 3600


def set_timeouts() -> None:
    # By default MLflow's client keeps trying a dead server for minutes. We try again ourselves.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    _give_transfers_time()


@functools.cache
def _give_transfers_time() -> None:
    """A server that proxies artifacts answers only when it has moved the whole file to or from its store.

    MLflow has one timeout for all requests, and its artifact client takes no other, so we wrap that client's requests.
    """
    from mlflow.store.artifact import http_artifact_repo

    module: Any = http_artifact_repo
    request = module.http_request

    def with_timeout(host: Any, endpoint: str, method: str, **options: Any) -> Any:
        seconds = 0
        if method == "PUT" and hasattr(options.get("data"), "fileno"):
            seconds = _LEAST_UPLOAD_S + os.fstat(options["data"].fileno()).st_size // _SLOWEST_BYTES_PER_S
        elif options.get("stream") or "/mpu/complete" in endpoint:
            seconds = _UNKNOWN_SIZE_S
        if seconds > int(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", 0)):
            options.setdefault("timeout", seconds)
        return request(host, endpoint, method, **options)

    module.http_request = with_timeout
