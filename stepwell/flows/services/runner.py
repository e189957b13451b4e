"""Starts the runs that the UI and the schedules ask for: `python -m stepwell.flows.services.runner NAME ...`.

Each NAME is a deployment, as FLOW/DEPLOYMENT. Each run gets a process of its own.
"""

import asyncio
import sys
from contextlib import suppress
from typing import Any

from prefect import get_client
from prefect._internal.observers import FlowRunCancellingObserver
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.runner._scheduled_run_poller import ScheduledRunPoller
from prefect.runner._state_proposer import StateProposer

from stepwell.flows.prefect_client import UNREACHABLE


def _outlast_outages(owner: type, method: str) -> None:
    """After three failed polls Prefect's runner ends, with its runs, or stops heeding Cancel for good."""
    poll = getattr(owner, method)

    async def poll_if_possible(*args: Any, **kwargs: Any) -> None:
        with suppress(*UNREACHABLE):
            await poll(*args, **kwargs)

    setattr(owner, method, poll_if_possible)


def _spare_retried_runs() -> None:
    """A failed run's process takes seconds to exit. Prefect then calls the run crashed, even if Retry came first."""
    propose = StateProposer.propose_crashed

    async def propose_unless_retried(self: Any, flow_run: Any, message: str) -> Any:
        with suppress(ObjectNotFound, *UNREACHABLE):
            now = await self._client.read_flow_run(flow_run.id)
            starts, is_waiting = now.run_count - flow_run.run_count, now.state.is_scheduled() or now.state.is_pending()
            if starts > 1 or (starts == 1 and is_waiting):
                return None
        return await propose(self, flow_run, message)

    StateProposer.propose_crashed = propose_unless_retried  # type: ignore[method-assign]


def _spare_runs_that_moved_on() -> None:
    """A cancelled run's process takes seconds to exit. Prefect then forces Cancelled, over a Retry or a result."""
    propose = StateProposer.propose_cancelled

    async def propose_unless_moved_on(self: Any, flow_run: Any, *args: Any, **kwargs: Any) -> bool:
        with suppress(ObjectNotFound, *UNREACHABLE):
            now = (await self._client.read_flow_run(flow_run.id)).state
            began_again = flow_run.state.is_cancelling() and (
                now.is_scheduled() or now.is_pending() or now.is_running()
            )
            if began_again or now.is_completed():
                return True
        return await propose(self, flow_run, *args, **kwargs)

    StateProposer.propose_cancelled = propose_unless_moved_on  # type: ignore[method-assign]


class _Runner(Runner):
    def handle_sigterm(self, *args: Any, **kwargs: Any) -> None:
        """Prefect's own handler exits without awaiting `stop`, which is what cancels the runs in good order."""
        self.execute_in_background(self.astop)


async def _serve(names: list[str]) -> None:
    # No limit here: runs take turns by themselves, and say so on their pages.
    runner = _Runner(name="stepwell", query_seconds=2, prefetch_seconds=2, limit=None, pause_on_shutdown=False)
    async with get_client() as client:
        for name in names:
            with suppress(ObjectNotFound):  # deleted in the UI before this runner replaced one that died
                deployment = await client.read_deployment_by_name(name)
                runner._deployment_registry.register_deployment(deployment.id, deployment.name)
    await runner.start()


if __name__ == "__main__":
    _outlast_outages(ScheduledRunPoller, "_get_and_submit_flow_runs")
    _outlast_outages(FlowRunCancellingObserver, "_check_for_cancelled_flow_runs")
    _spare_retried_runs()
    _spare_runs_that_moved_on()
    asyncio.run(_serve(sys.argv[1:]))
