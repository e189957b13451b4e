import asyncio
import threading

from prefect.events import Event
from prefect.events.clients import NullEventsClient
from prefect.events.worker import EventsWorker

from stepwell.flows.reporting.events import events_in_batches


def test_waiting_events_go_in_one_batch_in_order_and_a_drain_sends_them_all(monkeypatch):
    sent, is_sending, may_return = [], threading.Event(), threading.Event()

    class Client(NullEventsClient):
        async def emit(self, event):
            is_sending.set()
            await asyncio.to_thread(may_return.wait, 60)
            sent.append(event.event)

    monkeypatch.setattr("prefect.client.orchestration.get_client", NullEventsClient)
    worker, names, batches = EventsWorker.instance(Client), [f"event-{i}" for i in range(5)], []
    monkeypatch.setattr(EventsWorker, "instance", lambda: worker)
    with events_in_batches():
        handle = worker._handle
        worker._handle = lambda first: batches.append(first.event) or handle(first)
        for name in names:
            worker.send(Event(event=name, resource={"prefect.resource.id": "run"}))
        assert is_sending.wait(60)
        drained = worker._drain()
        may_return.set()
        assert drained.result(60)
    assert (sent, batches, worker._queue.unfinished_tasks) == (names, names[:1], 0)
