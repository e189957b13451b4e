"""Which MLflow to talk to."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from stepwell.records.files import new_file

if TYPE_CHECKING:
    from mlflow import MlflowClient

# By default MLflow's client keeps trying a dead server for minutes. We try again ourselves.
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@dataclass(frozen=True)
class TrackingServer:
    uri: str
    artifacts: Path | None = None
    """Where the embedded one keeps files. The user's own decides that itself."""

    @classmethod
    def embedded(cls, home: Path) -> "TrackingServer":
        return cls(f"sqlite:///{home / 'mlflow.db'}", home / "artifacts")

    def connect(self) -> "MlflowClient":
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        if not self.artifacts:
            return MlflowClient(self.uri)
        with FileLock(self.artifacts.with_name("mlflow.lock")):
            if not (database := self.artifacts.with_name("mlflow.db")).exists():
                # The first client creates the tables. MLflow can't open a database in which that was cut short.
                with new_file(database) as partial:
                    MlflowClient(f"sqlite:///{partial}")
            return MlflowClient(self.uri, registry_uri=self.uri)

    def experiment_id(self, client: "MlflowClient", name: str) -> str:
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                client.restore_experiment(experiment.experiment_id)
            return str(experiment.experiment_id)
        tags = {"mlflow.experimentKind": "custom_model_development"}  # or its traces make the UI hide the runs
        return str(client.create_experiment(name, str(self.artifacts) if self.artifacts else None, tags))
