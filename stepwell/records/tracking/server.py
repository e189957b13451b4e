"""Which MLflow to talk to."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwell.configs.secrets import redact
from stepwell.errors import BadInput, StepwellError
from stepwell.imports import without_data_libraries
from stepwell.records.tracking import database
from stepwell.records.tracking.timeouts import set_timeouts

if TYPE_CHECKING:
    from mlflow import MlflowClient

_CLIENT_DEFAULTS = {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
_DATABRICKS = re.compile(
    r"(?i)databricks(-uc)?(:|$)|https?://[^/?#]*\.(databricks\.com|azuredatabricks\.net)([:/?#]|$)"
)
_LOG = logging.getLogger("stepwell")
_CONNECTING = threading.Lock()
"""Two threads that import MLflow at once can each get it half made. On NFS, a file lock may not prevent that."""


@dataclass(frozen=True)
class TrackingServer:
    uri: str
    artifacts: Path | None = None
    """The embedded MLflow's artifact folder. None for the user's own server."""

    @classmethod
    def embedded(cls, home: Path) -> "TrackingServer":
        return cls(f"sqlite:///{home / 'mlflow.db'}", home / "artifacts")

    @property
    def address(self) -> str:
        """The URI without its secrets."""
        return str(redact(self.uri))

    def check_supported(self) -> None:
        """Refuses Databricks by its URI, with no request and no import of MLflow."""
        registry = "" if self.artifacts else os.environ.get("MLFLOW_REGISTRY_URI", "")
        for variable, uri in (("MLFLOW_TRACKING_URI", self.uri), ("MLFLOW_REGISTRY_URI", registry)):
            if _DATABRICKS.match(uri):
                raise BadInput(
                    f"{variable} names Databricks, which stepwell does not support: its experiments, registry and "
                    f"artifacts differ from open-source MLflow's. Unset {variable}, or name an open-source server."
                )

    def connect(self, warn: Callable[[str], None] = _LOG.warning) -> "MlflowClient":
        """`warn` is told if the embedded database had to be rebuilt or migrated."""
        self.check_supported()
        with _CONNECTING:
            for name, value in _CLIENT_DEFAULTS.items():
                os.environ.setdefault(name, value)
            with without_data_libraries():
                from mlflow import MlflowClient

            set_timeouts()
            if not self.artifacts:
                return MlflowClient(self.uri)
            database.ensure_schema(self.artifacts.with_name("mlflow.db"), warn)
            return MlflowClient(self.uri, registry_uri=self.uri)

    def find_experiment(self, client: "MlflowClient", name: str) -> str | None:
        """The id of the active experiment. A deleted one is never restored, since that would bring back its runs."""
        if not (experiment := client.get_experiment_by_name(name)):
            return None
        if experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
        if not self.artifacts:
            raise BadInput(
                f"logger.mlflow.experiment_name: the experiment {name!r} was deleted on {self.address}, which keeps "
                "its name taken. Choose another with logger.mlflow.experiment_name=NAME."
            )
        database.rename_deleted_experiment(self.artifacts.with_name("mlflow.db"), experiment.experiment_id, name)
        return None

    def experiment_id(self, client: "MlflowClient", name: str) -> str:
        """The experiment's id. It is created if need be."""
        from mlflow.exceptions import MlflowException

        tags = {"mlflow.experimentKind": "custom_model_development"}  # or its traces make the UI hide the runs
        location = str(self.artifacts) if self.artifacts else None
        try:
            return self.find_experiment(client, name) or str(client.create_experiment(name, location, tags))
        except MlflowException as error:
            # Another run, started at the same moment, may have created it first.
            if error.error_code == "RESOURCE_ALREADY_EXISTS" and (found := self.find_experiment(client, name)):
                return found
            raise


@contextmanager
def suppress_error_code(code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


def cause_of(error: BaseException) -> str:
    """One line for the terminal. MLflow wraps a network error several times, and the innermost says the most."""
    if isinstance(error, ModuleNotFoundError):
        return f"the Python module {error.name} is not installed"
    inner: Any = error
    while "failed with" in str(error) and (inner.__cause__ or inner.__context__):
        inner = inner.__cause__ or inner.__context__
    text = redact(str(inner).strip().partition("\n")[0] or type(inner).__name__)
    return str(text if isinstance(error, StepwellError) else text[:300]).rstrip(".")
