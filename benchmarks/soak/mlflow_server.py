"""An MLflow server in place of a user's own. stepwell does not look after such a server, so the soak does."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import psutil

from benchmarks.soak.victims import descendants
from stepwell.flows.services.prefect_server import is_healthy, reserved_port, server_command
from stepwell.processes.supervisor import Service


class MlflowServer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._stack = folder, ExitStack()

    def __enter__(self) -> Self:
        self._folder.mkdir()
        with ExitStack() as stack:
            port = stack.enter_context(reserved_port())
            self.url, env = f"http://127.0.0.1:{port}", os.environ | {"STEPWELL_HOME": str(self._folder)}
            self._command, log = server_command("mlflow", "127.0.0.1", port), self._folder / "log"
            self._service = stack.enter_context(Service("MLflow", self._command, env, log, grace_s=0))
            self.wait()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def processes(self) -> list[psutil.Process]:
        """Starts it again if it was killed."""
        self._service.restart_if_ended()
        return [process for process in descendants(psutil.Process()) if self._is_server(process)]

    def _is_server(self, process: psutil.Process) -> bool:
        try:
            return process.cmdline() == self._command
        except psutil.Error:
            return False

    def wait(self) -> None:
        self._service.wait_until(lambda: not self._service.restart_if_ended() and is_healthy(f"{self.url}/health"))
