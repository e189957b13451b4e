"""MLflows of the user's own: a real server, and an environment with an older release."""

import os
import shutil
import subprocess
import sys

import pytest

from stepwell.flows.services.prefect_server import is_healthy
from stepwell.processes.supervisor import Service
from tests.project import free_port

_OLD = ["mlflow-skinny==3.3.2", "alembic", "flask", "graphene", "pandas<3", "sqlalchemy<2.1"]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def old_python(folder):
    """The interpreter of a new environment with MLflow 3.3, which has no API for spans and an older schema."""
    if not shutil.which("uv"):
        unavailable("needs uv on the PATH")
    python = folder / "bin/python"
    for words in (
        ["venv", "--python", sys.executable, folder],
        ["pip", "install", "--python", python, "--exclude-newer", "2026-12-25", *_OLD],
    ):
        done = subprocess.run(["uv", *words], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            unavailable(f"can't install MLflow 3.3: {done.stderr}")
    return python


class RemoteServer:
    """MLflow's own `mlflow server`, which keeps artifacts behind HTTP."""

    def __init__(self, folder, python=sys.executable):
        self.port, self.python = free_port(), python
        self.folder, self.url = folder, f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [str(self.python), "-m", "mlflow", "server", "--port", str(self.port), "--workers", "1"]
        command += ["--backend-store-uri", f"sqlite:///{self.folder}/db"]
        command += ["--artifacts-destination", f"{self.folder}/files"]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.service = Service("MLflow", command, env, self.folder / "log", grace_s=0)
        self.service.wait_until(lambda: is_healthy(f"{self.url}/health"))

    def kill(self, *_):
        self.service.__exit__()
