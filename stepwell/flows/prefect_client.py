"""Prefect's client, made to suit a run that must not wait for its server."""

import base64
import json
import os
import queue
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

import httpx
from prefect import Flow, flow_engine, get_client, settings
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogWorker

from stepwell.flows.home import home
from stepwell.flows.links import embedded_prefect_ui
from stepwell.flows.services.prefect_server import PrefectApi

UNREACHABLE = (httpx.HTTPError, ConnectionError)
T = TypeVar("T")

# At a flow's end, the engine would wait up to a second for its heartbeat's thread to wake. The async engine doesn't.
flow_engine._send_heartbeats = partial(flow_engine._send_heartbeats, join_on_exit=False)


@contextmanager
def using(api: PrefectApi) -> Iterator[None]:
    api.wait()
    if api.is_ours:
        _bypass_proxies(httpx.URL(api.url).host)
    with settings.temporary_settings({getattr(settings, name): value for name, value in _settings_for(api).items()}):
        yield


def environment_for(api: PrefectApi) -> dict[str, str]:
    """The environment of a child process that uses `api`. It reads the user's profile only for the user's server."""
    env = {**os.environ} | _settings_for(api)
    if api.is_ours:
        env |= {"PREFECT_PROFILES_PATH": str(home() / "no-profiles.toml"), "PREFECT_PROFILE": None}
    return {name: json.dumps(v) if isinstance(v, dict) else v for name, v in env.items() if v is not None}


def _settings_for(api: PrefectApi) -> dict[str, Any]:
    """The settings that point Prefect at `api`. For our server, empty values override the user's credentials."""
    if not api.is_ours:
        return {"PREFECT_API_URL": api.url}
    # Prefect merges the headers of all its sources, so they can only be overwritten, and they win over its own.
    needed = {
        "authorization": f"Basic {base64.b64encode(api.auth.encode()).decode()}" if api.auth else "",
        "host": httpx.URL(api.url).netloc.decode(),
    }
    headers = settings.get_current_settings().client.custom_headers
    return {
        "PREFECT_API_URL": api.url,
        "PREFECT_API_AUTH_STRING": api.auth or "",
        "PREFECT_API_KEY": "",
        "PREFECT_API_SSL_CERT_FILE": "",
        "PREFECT_CLIENT_CUSTOM_HEADERS": {name: needed.get(name.lower(), "") for name in headers},
        "PREFECT_RESULTS_DEFAULT_STORAGE_BLOCK": None,
        "PREFECT_UI_URL": embedded_prefect_ui(),
    }


def _bypass_proxies(host: str) -> None:
    """Prefect's client sends even a request for loopback to the HTTP_PROXY that clusters often set."""
    if (proxies := urllib.request.getproxies()) and not urllib.request.proxy_bypass(host):
        os.environ["no_proxy"] = ",".join(filter(None, (proxies.get("no"), host)))


@contextmanager
def short_timeouts(retries: int = 0) -> Iterator[None]:
    """Shortens timeouts: by default a dead server blocks a call for over a minute. A busy one needs `retries`."""
    updates: dict[Any, Any] = {
        settings.PREFECT_CLIENT_MAX_RETRIES: retries,
        settings.PREFECT_API_REQUEST_TIMEOUT: 8,
    }
    with settings.temporary_settings(updates):
        yield


def server_answers() -> bool:
    if not settings.get_current_settings().api.url:
        return False
    # With settings of its own, so that it is not the flow's client, whose timeout is long.
    with short_timeouts(), get_client({"timeout": httpx.Timeout(5, connect=2)}, sync_client=True) as client:
        return client.api_healthcheck() is None


def in_subflow(flow_name: str, run_name: str, work: Callable[[], T]) -> T:
    """Runs `work` as a subflow, or directly if the server is down: unlike a task, a subflow can't begin without it."""
    outcome: Future[T] = Future()

    def drive() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
            raise

    if server_answers():
        with suppress(*UNREACHABLE), short_timeouts(retries=2):
            Flow(drive, name=flow_name, flow_run_name=run_name, persist_result=False)(return_state=True)
    return outcome.result() if outcome.done() else work()


def flush_events_and_logs(last_task_run: UUID | None) -> None:
    """Flushes the task runs and logs that Prefect sends in the background, before a private server ends."""
    is_up = server_answers()
    _drain_events(timeout_s=10 if is_up else 0)
    if not is_up:
        return
    APILogWorker.drain_all(timeout=3)
    deadline = time.monotonic() + 8
    with suppress(*UNREACHABLE), short_timeouts(), get_client(sync_client=True) as client:
        while last_task_run and time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                if (state := client.read_task_run(last_task_run).state) and state.is_final():
                    return
            time.sleep(0.2)


def _drain_events(timeout_s: float) -> None:
    """Drops the events that are still unsent after the timeout.

    At exit Prefect would try each of them for seconds, with no overall limit. Only its private queues can be emptied.
    """
    workers = list(EventsWorker._instances.values())  # type: ignore[misc]
    EventsWorker.drain_all(timeout=timeout_s)
    for worker in workers:
        with suppress(queue.Empty):
            while worker._queue.get_nowait() is not None:
                worker._queue.task_done()
            worker._queue.put_nowait(None)  # which tells the worker to stop
