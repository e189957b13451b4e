"""Prefect's client, made to suit a run that must not wait for its server."""

import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from uuid import UUID

import httpx
from prefect import Flow, get_client, settings
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogWorker

from stepwell.flows.services.prefect_server import PrefectApi

UNREACHABLE = (httpx.HTTPError, ConnectionError)
T = TypeVar("T")


@contextmanager
def using(api: PrefectApi) -> Iterator[None]:
    api.wait()
    updates: dict[Any, Any] = {settings.PREFECT_API_URL: api.url}
    if api.is_ours:
        updates |= {settings.PREFECT_API_AUTH_STRING: api.auth, settings.PREFECT_API_KEY: None}
    with settings.temporary_settings(updates):
        yield


@contextmanager
def impatient(retries: int = 0) -> Iterator[None]:
    """By default a call to a dead server blocks for over a minute. A busy one needs some `retries`."""
    updates: dict[Any, Any] = {
        settings.PREFECT_CLIENT_MAX_RETRIES: retries,
        settings.PREFECT_API_REQUEST_TIMEOUT: 8,
    }
    with settings.temporary_settings(updates):
        yield


def server_answers() -> bool:
    return PrefectApi(settings.get_current_settings().api.url or "").is_up()


def in_subflow(flow_name: str, run_name: str, work: Callable[[], T]) -> T:
    """Unlike a task, a subflow needs the server, to begin and to end. Without it the work is done all the same."""
    outcome: Future[T] = Future()

    def drive() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
            raise

    if server_answers():
        with suppress(*UNREACHABLE), impatient(retries=2):
            Flow(drive, name=flow_name, flow_run_name=run_name, persist_result=False)(return_state=True)
    return outcome.result() if outcome.done() else work()


def deliver_reports(last_task_run: UUID | None) -> None:
    """Task runs and logs are sent in the background. A private server must have them before it ends."""
    workers = list(EventsWorker._instances.values())  # type: ignore[misc]
    is_up = server_answers()
    EventsWorker.drain_all(timeout=10 if is_up else 0)
    for worker in workers:
        _abandon_events(worker)
    if not is_up:
        return
    APILogWorker.drain_all(timeout=3)
    deadline = time.monotonic() + 8
    with suppress(*UNREACHABLE), impatient(), get_client(sync_client=True) as client:
        while last_task_run and time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                if (state := client.read_task_run(last_task_run).state) and state.is_final():
                    return
            time.sleep(0.2)


def _abandon_events(worker: EventsWorker) -> None:
    """At exit Prefect tries each unsent event for seconds, with no overall limit."""
    with suppress(queue.Empty):
        while worker._queue.get_nowait() is not None:
            worker._queue.task_done()
        worker._queue.put_nowait(None)  # which tells it to stop
