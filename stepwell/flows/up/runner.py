"""Starts the runs that the UI and the schedules ask for: `python -m stepwell.flows.up.runner NAME ...`.

Each NAME is a deployment, as FLOW/DEPLOYMENT. This home's pipelines are served too. Each run gets a process of its own.

`_patch_prefect` wraps four methods of Prefect's private classes, because `Runner` has no setting or hook for what they
do. tests/flows/test_runner.py fails if Prefect changes under any of them.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partialmethod
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect._internal.observers import FlowRunCancellingObserver
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.runner._scheduled_run_poller import ScheduledRunPoller
from prefect.runner._state_proposer import StateProposer

from stepwell.errors import BadInput
from stepwell.flows.prefect_client import UNREACHABLE
from stepwell.flows.up.pipelines import pipeline_names

Method = Callable[..., Awaitable[Any]]


def _patch_prefect() -> None:
    for owner, name, wrapper in (
        (ScheduledRunPoller, "_get_and_submit_flow_runs", _poll_unless_unreachable),
        (FlowRunCancellingObserver, "_check_for_cancelled_flow_runs", _poll_unless_unreachable),
        (StateProposer, "propose_crashed", _crash_unless_retried),
        (StateProposer, "propose_cancelled", _cancel_unless_retried_or_completed),
    ):
        setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))


async def _poll_unless_unreachable(self: Any, poll: Method, *args: Any, **kwargs: Any) -> None:
    """After three failed polls Prefect's runner exits and ends its runs, or ignores Cancel from then on."""
    with suppress(*UNREACHABLE):
        await poll(self, *args, **kwargs)


async def _crash_unless_retried(self: Any, propose: Method, flow_run: Any, message: str) -> Any:
    """A failed run's process takes seconds to exit. Prefect then marks the run Crashed, even if Retry came first."""
    with suppress(ObjectNotFound, *UNREACHABLE):
        now = await _reload(flow_run)
        starts, is_waiting = now.run_count - flow_run.run_count, now.state.is_scheduled() or now.state.is_pending()
        if starts > 1 or (starts == 1 and is_waiting):
            return None
    return await propose(self, flow_run, message)


async def _cancel_unless_retried_or_completed(self: Any, propose: Method, flow_run: Any, *args: Any, **kw: Any) -> Any:
    """A cancelled run's process takes seconds to exit. Prefect then forces Cancelled, over a Retry or a result."""
    with suppress(ObjectNotFound, *UNREACHABLE):
        now = (await _reload(flow_run)).state
        is_retried = flow_run.state.is_cancelling() and (now.is_scheduled() or now.is_pending() or now.is_running())
        if is_retried or now.is_completed():
            return True
    return await propose(self, flow_run, *args, **kw)


async def _reload(flow_run: Any) -> Any:
    async with get_client() as client:
        return await client.read_flow_run(flow_run.id)


class _StoredDeployment(RunnerDeployment):
    """`Runner.aadd_deployment` applies a deployment, which would overwrite its form and the user's edits."""

    async def aapply(self, *args: Any, **kwargs: Any) -> UUID:
        async with get_client() as client:
            return (await client.read_deployment_by_name(self.full_name)).id


class _Runner(Runner):
    def handle_sigterm(self, *args: Any, **kwargs: Any) -> None:
        """Prefect's own handler exits without awaiting `stop`, which is what cancels the runs cleanly."""
        self.execute_in_background(self.astop)


async def _serve(names: list[str]) -> None:
    # No limit here: each run waits in `run_queue`, and says so on its page.
    runner = _Runner(name="stepwell", query_seconds=2, prefetch_seconds=2, limit=None, pause_on_shutdown=False)
    for name in names:
        await _add(runner, name)
    following = asyncio.create_task(_follow_pipelines(runner))
    await runner.start()
    following.cancel()


async def _add(runner: Runner, full_name: str) -> None:
    flow_name, _, name = full_name.partition("/")
    with suppress(ObjectNotFound):  # deleted in the UI since it was registered
        # Not validated, since that would cut ".py" off a name.
        await runner.aadd_deployment(_StoredDeployment.model_construct(flow_name=flow_name, name=name))


async def _follow_pipelines(runner: Runner) -> None:
    """A pipeline registers itself when it first runs, which may be long after this runner started."""
    added = set()
    while True:
        with suppress(OSError, BadInput, *UNREACHABLE):
            for deployment_id, name in pipeline_names().items():
                if deployment_id not in added:
                    await _add(runner, name)
                    added.add(deployment_id)
        await asyncio.sleep(2)


if __name__ == "__main__":
    _patch_prefect()
    asyncio.run(_serve(sys.argv[1:]))
