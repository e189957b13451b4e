"""`stepwell up`: a Prefect server, an MLflow server and a runner, kept alive until they are stopped."""

import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NoReturn

from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import redact
from stepwell.errors import BadInput
from stepwell.flows.home import Servers, announce, being_up, home
from stepwell.flows.services.guard import LOOPBACK
from stepwell.flows.services.prefect_server import (
    PrefectApi,
    address_of,
    answers,
    server_command,
    start_server,
    users_own_server,
)
from stepwell.tasks.observer import Observer
from stepwell.workers.keeper import Service


@dataclass(frozen=True)
class Addresses:
    host: str
    prefect_port: int
    mlflow_port: int


def up(recipes: Sequence[Recipe], at: Addresses, observer: Observer, ready: Callable[[str, str], None]) -> NoReturn:
    """Calls `ready` with the addresses of the two UIs."""
    auth, own_mlflow, own_prefect = _auth(at.host), os.environ.get("MLFLOW_TRACKING_URI"), users_own_server()
    _check_names(recipes)
    with being_up(), ExitStack() as stack:
        ports = {} if own_prefect else {"--prefect-port": at.prefect_port}
        _check_ports(at.host, ports | ({} if own_mlflow else {"--mlflow-port": at.mlflow_port}))
        observer.stage("Starting the servers")
        api = own_prefect or stack.enter_context(start_server(at.host, at.prefect_port, auth, private=False))
        services = [api.service] if api.service else []
        mlflow = None if own_mlflow else address_of(at.host, at.mlflow_port)
        if mlflow:
            command = server_command("mlflow", at.host, at.mlflow_port)
            service = Service("MLflow's server", command, os.environ, home("logs") / "mlflow.log", grace_s=4)
            services.append(stack.enter_context(service))
        from stepwell.flows import liveness, prefect_client  # these import Prefect, while the servers start
        from stepwell.flows.reporting import links
        from stepwell.flows.services.deploy import deploy

        stack.enter_context(prefect_client.using(api))
        if mlflow:
            service.wait_until(lambda: answers(f"{mlflow}/health"))
        announce(Servers(api.url.removesuffix("/api") if api.is_ours else None, mlflow, auth))
        services.append(stack.enter_context(_start_runner(api, deploy(recipes, api, stack))))
        ready(links.prefect_ui(), redact(mlflow or str(own_mlflow)))
        while True:
            with suppress(*prefect_client.UNREACHABLE), prefect_client.impatient():
                liveness.mark_crashed_runs()
            for service in services:
                if service.restart_if_ended():
                    observer.warn(f"{service.name} ended unexpectedly, and was started again.")
            time.sleep(2)


def _start_runner(api: PrefectApi, deployments: list[str]) -> Service:
    env = {**os.environ, "PREFECT_API_URL": api.url}
    if api.is_ours:
        env = {name: value for name, value in env.items() if name not in ("PREFECT_API_KEY", "PREFECT_API_AUTH_STRING")}
        env |= {"PREFECT_API_AUTH_STRING": api.auth} if api.auth else {}
    command = [sys.executable, "-P", "-m", "stepwell.flows.services.runner", *deployments]
    return Service("The runner", command, env, home("logs") / "runner.log", grace_s=15)


def _auth(host: str) -> str | None:
    auth = os.environ.get("STEPWELL_AUTH") or None
    if auth and not all(auth.partition(":")):
        raise BadInput("STEPWELL_AUTH should be user:password.")
    if host not in LOOPBACK and not auth:
        raise BadInput(
            f"--host {host} needs authentication, because whoever can start a run can run code on this machine. "
            "Set STEPWELL_AUTH=user:password, or keep the default host and use an SSH tunnel."
        )
    return auth


def _check_names(recipes: Sequence[Recipe]) -> None:
    (name, count), *_ = Counter(["terminal", *(recipe.name for recipe in recipes)]).most_common()
    if count > 1:
        raise BadInput(f"two deployments would be named {name}. Give a recipe another `name:`.")


def _check_ports(host: str, ports: dict[str, int]) -> None:
    with ExitStack() as taken:
        for flag, port in ports.items():
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                taken.enter_context(socket.create_server((host, port), family=family))
            except (OSError, OverflowError) as error:
                cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
                raise BadInput(f"can't listen on port {port} of {host}: {cause}. Choose another with {flag}.") from None
