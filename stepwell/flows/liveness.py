"""Turns a flow run Crashed once its process is gone, even if nothing was left to say so.

A driver holds a lock on a file named after its flow run. A file whose lock is free belongs to a dead one,
on this host or on another that shares the home.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from stepwell.flows.home import home
from stepwell.records import lock

_KEPT_FOR_OTHER_SERVERS_S = 30 * 24 * 3600
"""A run that this server doesn't know may be on the server of another Prefect profile, which has yet to be told."""
_UNTIL_EXIT = ExitStack()
_is_alive = partial(lock.is_held, shared=True)


@contextmanager
def holding_liveness_lock(flow_run_id: UUID) -> Iterator[None]:
    """Marks the flow run as alive. The file stays afterwards, until the server has the run's final state."""
    # Shared, because Retry can start a process while the one before is still leaving.
    with lock.holding(home("live") / str(flow_run_id), shared=True):
        yield


def hold_liveness_lock(flow_run_id: UUID) -> None:
    """Holds the lock until this process exits, because Prefect reports the run's end only after our code returns."""
    _UNTIL_EXIT.enter_context(holding_liveness_lock(flow_run_id))


def mark_crashed_runs() -> None:
    with get_client(sync_client=True) as client:
        for file in home("live").glob("????????-????-????-????-????????????"):  # NFS puts files of its own here
            with suppress(FileNotFoundError, ValueError):  # another process, on any host, may be doing the same
                if not _is_alive(file) and _report_end(client, file) and not _is_alive(file):
                    file.unlink()


def _report_end(client: Any, file: Path) -> bool:
    """Gives a dead driver's flow run its final state. Returns whether its file may be deleted."""
    flow_run_id = UUID(file.name)
    try:
        state = client.read_flow_run(flow_run_id).state
        if state is None or _is_alive(file):  # Retry may have started it meanwhile
            return False
        if state.is_cancelling():
            client.set_flow_run_state(flow_run_id, Cancelled(), force=True)
        elif state.is_running():
            message = "Its process is gone. Retry goes on from the last finished step."
            client.set_flow_run_state(flow_run_id, Crashed(message=message), force=True)
        if state.is_running() or state.is_crashed():  # the runner may have noticed first
            _end_what_was_running(client, flow_run_id)
    except ObjectNotFound:
        return time.time() - file.stat().st_mtime > _KEPT_FOR_OTHER_SERVERS_S
    return True


def _end_what_was_running(client: Any, flow_run_id: UUID) -> None:
    """Marks running tasks and subflows Crashed, or their bars would grow for ever and crowd the run's graph."""
    own, running = {"any_": [flow_run_id]}, {"type": {"any_": ["RUNNING"]}, "name": None}
    for task_run in client.read_task_runs(task_run_filter=TaskRunFilter(flow_run_id=own, state=running)):
        client.set_task_run_state(task_run.id, Crashed(), force=True)
    for subflow in client.read_flow_runs(flow_run_filter=FlowRunFilter(parent_flow_run_id=own, state=running)):
        client.set_flow_run_state(subflow.id, Crashed(), force=True)
        _end_what_was_running(client, subflow.id)
