"""The embedded MLflow server's application, in a process of its own."""

import os
import subprocess
import sys

from stepwell.records.tracking.server import TrackingServer

SCRIPT = """
import sys

from starlette.testclient import TestClient

from stepwell.flows.services.serve import _mlflow_app


def database_modules():
    return {name for name in list(sys.modules) if name.endswith(("sqlalchemy_store", "db.models", "dbmodels.models"))}


client = TestClient(_mlflow_app("127.0.0.1"), base_url="http://127.0.0.1:5000")
before = database_modules()
client.post("/graphql", json={"query": "{__typename}"}).raise_for_status()
client.post("/ajax-api/2.0/mlflow/runs/search", json={"experiment_ids": ["0"]}).raise_for_status()
client.get("/ajax-api/2.0/mlflow/model-versions/search").raise_for_status()
print(sorted(database_modules() - before))
"""
STORES = """
from starlette.testclient import TestClient

from stepwell.flows.services.serve import _mlflow_app

client = TestClient(_mlflow_app("127.0.0.1"), base_url="http://127.0.0.1:5000")
client.post("/api/2.0/mlflow/experiments/create", json={"name": "served"}).raise_for_status()
client.post("/api/2.0/mlflow/registered-models/create", json={"name": "served"}).raise_for_status()
"""


def test_the_server_uses_the_embedded_database_and_artifact_folder(tmp_path):
    """It is told of them through MLflow's private environment variables."""
    env = os.environ | {"STEPWELL_HOME": str(home := tmp_path / "home")}
    subprocess.run([sys.executable, "-c", STORES], cwd=tmp_path, env=env, check=True)
    client = TrackingServer.embedded(home).connect()
    assert client.get_experiment_by_name("served").artifact_location.startswith(str(home / "artifacts"))
    assert client.get_registered_model("served")


def test_the_requests_of_a_run_s_page_import_no_database_models(tmp_path):
    """The page sends them at once, and two such imports in different threads can break the server for good."""
    env = os.environ | {"STEPWELL_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stdout + done.stderr
