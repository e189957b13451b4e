import asyncio

import pytest
from prefect import Flow, get_client
from prefect.runner._state_proposer import StateProposer
from prefect.states import Cancelling, Completed, Running, Scheduled

from stepwell.flows.services import runner


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [(Cancelling, "Cancelled"), (Scheduled, "Scheduled"), (Running, "Running"), (Completed, "Completed")],
)
def test_a_cancel_that_ends_late_spares_a_retry_and_a_result(prefect, monkeypatch, meanwhile, expected):
    monkeypatch.setattr(StateProposer, "propose_cancelled", StateProposer.propose_cancelled)
    runner._spare_runs_that_moved_on()
    flow_run = prefect.create_flow_run(Flow(lambda: None, name="cancelled"), state=Running())
    prefect.set_flow_run_state(flow_run.id, Cancelling(), force=True)
    as_cancelled = prefect.read_flow_run(flow_run.id)
    prefect.set_flow_run_state(flow_run.id, meanwhile(), force=True)

    async def finish_cancelling():
        async with get_client() as client:
            return await StateProposer(client=client).propose_cancelled(as_cancelled)

    assert asyncio.run(finish_cancelling())
    assert prefect.read_flow_run(flow_run.id).state_name == expected
