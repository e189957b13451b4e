"""The runner's workarounds, each run through the part of Prefect that it wraps."""

import asyncio
import uuid
from unittest import mock

import httpx
import pytest
from prefect import Flow, get_client
from prefect._internal import observers
from prefect.client.orchestration import PrefectClient
from prefect.runner._state_proposer import StateProposer
from prefect.states import Cancelling, Completed, Failed, Running, Scheduled

from stepwell.flows.up import runner


@pytest.fixture(autouse=True)
def patched(monkeypatch):
    def undone_afterwards(owner, name, value):
        monkeypatch.setattr(owner, name, value)

    monkeypatch.setattr(runner, "setattr", undone_afterwards, raising=False)
    runner._patch_prefect()


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [(Cancelling, "Cancelled"), (Scheduled, "Scheduled"), (Running, "Running"), (Completed, "Completed")],
)
def test_a_cancel_that_ends_late_spares_a_retry_and_a_result(prefect, meanwhile, expected):
    flow_run = prefect.create_flow_run(Flow(lambda: None, name="cancelled"), state=Running())
    prefect.set_flow_run_state(flow_run.id, Cancelling(), force=True)
    as_cancelled = prefect.read_flow_run(flow_run.id)
    prefect.set_flow_run_state(flow_run.id, meanwhile(), force=True)

    async def finish_cancelling():
        async with get_client() as client:
            return await StateProposer(client=client).propose_cancelled(as_cancelled)

    assert asyncio.run(finish_cancelling())
    assert prefect.read_flow_run(flow_run.id).state_name == expected


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [
        ([Running], "Crashed"),
        ([Running, Failed, Scheduled], "Scheduled"),
        ([Running, Failed, Scheduled, Running], "Running"),
    ],
)
def test_a_process_that_exits_late_does_not_crash_a_retry(prefect, meanwhile, expected):
    as_submitted = prefect.create_flow_run(Flow(lambda: None, name="crashed"))
    for state in meanwhile:
        prefect.set_flow_run_state(as_submitted.id, state(), force=True)

    async def report_the_exit():
        async with get_client() as client:
            await StateProposer(client=client).propose_crashed(as_submitted, message="It exited with status 1.")

    asyncio.run(report_the_exit())
    assert prefect.read_flow_run(as_submitted.id).state_name == expected


def test_the_runner_polls_for_stored_deployments_through_an_outage_and_changes_none(prefect, monkeypatch):
    name = f"{uuid.uuid4().hex}.py"
    flow_id, schema = prefect.create_flow_from_name("stored"), {"type": "object", "x-stepwell": {}}
    deployment = prefect.create_deployment(flow_id, name, tags=["mine"], parameter_openapi_schema=schema)
    before, runners, polls = prefect.read_deployment(deployment), [], []

    def fast_runner(make=runner._Runner, **settings):
        runners.append(make(**settings | {"query_seconds": 0.01}))
        return runners[0]

    async def refuse(self, deployment_ids, **_):
        polls.append(deployment_ids)
        if len(polls) == 10:
            runners[0].handle_sigterm()
        raise httpx.ConnectError("refused")

    monkeypatch.setattr(runner, "_Runner", fast_runner)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(PrefectClient, "get_scheduled_flow_runs_for_deployments", refuse)
    asyncio.run(runner._serve(["stored/deleted", f"stored/{name}"]))
    assert polls[:10] == [[deployment]] * 10 and prefect.read_deployment(deployment) == before


def test_cancel_is_still_polled_for_after_an_outage(prefect, monkeypatch):
    polls, on_failure = mock.AsyncMock(side_effect=httpx.ConnectError("refused")), mock.Mock()
    monkeypatch.setattr(observers, "get_events_subscriber", mock.Mock(side_effect=ConnectionError))
    monkeypatch.setattr(PrefectClient, "read_flow_runs", polls)

    async def observe():
        async with observers.FlowRunCancellingObserver(print, polling_interval=0.01, on_failure=on_failure):
            while polls.call_count < 10 and not on_failure.called:
                await asyncio.sleep(0.01)
            assert not on_failure.called

    asyncio.run(observe())
