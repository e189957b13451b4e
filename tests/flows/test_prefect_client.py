import asyncio
import threading

from prefect.events import Event
from prefect.events.clients import NullEventsClient
from prefect.events.worker import EventsWorker

from stepwell.flows import prefect_client


def test_events_that_a_dead_server_has_not_taken_are_dropped_and_not_sent_at_exit(monkeypatch):
    sent, is_sending, may_return = [], threading.Event(), threading.Event()

    class StuckClient(NullEventsClient):
        async def emit(self, event):
            sent.append(event.event)
            is_sending.set()
            await asyncio.to_thread(may_return.wait, 60)

    monkeypatch.setattr(prefect_client, "server_answers", lambda: False)
    monkeypatch.setattr("prefect.client.orchestration.get_client", NullEventsClient)
    worker = EventsWorker.instance(StuckClient)
    for name in ("first", "second", "third"):
        worker.send(Event(event=name, resource={"prefect.resource.id": "run"}))
    assert is_sending.wait(60)
    prefect_client.flush_events_and_logs(None)
    may_return.set()
    worker.drain()  # as Prefect does at exit
    assert sent == ["first"]
