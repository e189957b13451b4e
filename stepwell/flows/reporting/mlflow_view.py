"""Has MLflow follow a run. Each part has a thread, so that it neither waits for another nor fails with it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput
from stepwell.flows.home import home, tracking_server
from stepwell.flows.reporting.follower import Follower
from stepwell.records.journal import Journal
from stepwell.records.schema import Commit, Validation
from stepwell.records.tracking.abandoned import abandoned_notes, end_abandoned_run, leaving_a_note
from stepwell.records.tracking.mirror import Mirror
from stepwell.records.tracking.runs import open_run
from stepwell.records.tracking.server import TrackingServer, cause_of
from stepwell.records.tracking.system import PERIOD_S
from stepwell.tasks.callbacks import Callback

_PATIENCE_S = 120
_PATIENCE_WHEN_STOPPED_S = 6
_CHECK_S = 5
_LONGEST_PAUSE_S = 600
"""Between attempts at a part that keeps failing, such as an upload that the store refuses."""
_PAUSE_BEFORE_ENDING_AGAIN_S = 30
_NOTES = "mlflow-runs"
"""In STEPWELL_HOME: a note for each MLflow run that is shown as running."""
_METRICS = "metrics"
_PARTS = (
    ("traces", Mirror.log_traces),
    ("artifacts", Mirror.log_small_files),
    ("artifacts", Mirror.log_checkpoints),
    ("registered model", Mirror.log_model),
)
_ending_abandoned_runs = threading.Lock()


def check_tracking(recipe: Recipe, callback: Callback) -> None:
    """Refuses a user's MLflow that could never take this run. One that is down or slow holds up no training."""
    server, refusals = tracking_server(), list[BadInput]()
    server.check_supported()
    if server.artifacts:
        return
    is_connected = threading.Event()

    def look() -> None:
        try:
            client = server.connect()
            is_connected.set()
            server.find_experiment(client, recipe.logger.mlflow.experiment_name)
        except BadInput as error:
            refusals.append(error)
        except Exception:  # the view reports it
            is_connected.set()

    callback.stage(f"Checking MLflow at {server.address}")
    (thread := threading.Thread(target=look, daemon=True)).start()
    is_connected.wait(6 * _CHECK_S)  # mostly the import of MLflow
    thread.join(_CHECK_S)
    if refusals:
        raise refusals[0]


def end_abandoned_runs() -> None:
    """Ends, in the background, the MLflow runs of killed drivers. It never raises, and is cheap if there are none."""

    def end(notes: list[tuple[Path, TrackingServer]]) -> None:
        has_failed = False
        for note, server in notes:
            try:
                end_abandoned_run(note, server)
            except Exception as error:
                logging.getLogger("stepwell").info("A killed driver's MLflow run was not ended: %s", cause_of(error))
                has_failed = True
        time.sleep(_PAUSE_BEFORE_ENDING_AGAIN_S if has_failed else 0)
        _ending_abandoned_runs.release()

    with suppress(Exception):
        servers = {tracking_server(), TrackingServer.embedded(home())}
        notes = [(note, server) for server in servers for note in abandoned_notes(home(_NOTES), server)]
        if notes and _ending_abandoned_runs.acquire(blocking=False):
            threading.Thread(target=end, args=(notes,), daemon=True).start()


class MlflowView(Callback):
    def __init__(self, journal: Journal, callbacks: Callback) -> None:
        self._journal, self._audience, self._server = journal, callbacks, tracking_server()
        self._mirror: Mirror | None = None
        self._note: Path | None = None
        self._stack = ExitStack()
        self._warned: dict[str, str] = {}
        """What the user was told of each failing part. Only an outage that has ended is told of again."""
        self._parts = [
            (name, Follower(partial(self._log_part, name, log), longest_pause_s=_LONGEST_PAUSE_S))
            for name, log in _PARTS
        ]
        self._metrics = Follower(self._log_metrics, every_s=PERIOD_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        is_hurried = not isinstance(error, Exception | None)
        self._audience.stage("Finishing the MLflow run")
        with self._stack:
            has_metrics = self._metrics.close(_PATIENCE_WHEN_STOPPED_S if is_hurried else _PATIENCE_S)
            patience_s = None if has_metrics and not is_hurried else 0.5
            lacking = dict.fromkeys(name for name, follower in self._parts if not follower.close(patience_s))
            if self._note and self._mirror and self._mirror.has_ended:
                self._note.unlink(missing_ok=True)
        if self._mirror and self._mirror.news:
            self._audience.note(self._mirror.news)
        if (lacking or not has_metrics) and not is_hurried:
            what = f"this run's {', '.join(lacking)}" if has_metrics else "part of this run"
            self._audience.warn(
                f"MLflow lacks {what}. When the cause is fixed, `stepwell resume {self._journal.quoted}` adds the rest."
            )

    def committed(self, commit: Commit) -> None:
        self._metrics.poke()

    def validated(self, validation: Validation) -> None:
        self._metrics.poke()

    def checkpointed(self, step: int) -> None:
        self._metrics.poke()

    def _log_metrics(self) -> None:
        """The other parts follow each success of this one."""
        try:
            self._mirror = self._mirror or self._open()
            self._mirror.log_metrics()
        except Exception as error:
            self._warn_of_outage(error)
            raise
        self._warned.pop(_METRICS, None)
        for _, follower in self._parts:
            follower.poke()

    def _open(self) -> Mirror:
        client = self._server.connect(self._audience.warn)
        run = open_run(client, self._server, self._journal, self._audience.note)
        if not self._note:
            note = leaving_a_note(home(_NOTES), self._server, run.info.run_id, self._journal)
            self._note = self._stack.enter_context(note)
        end_abandoned_runs()  # only now, when this run's own last driver no longer counts
        return Mirror(client, run, self._journal)

    def _log_part(self, name: str, log: Callable[[Mirror], None]) -> None:
        if not (mirror := self._mirror):
            return
        try:
            log(mirror)
        except Exception as error:
            try:
                mirror.check_reachable()
            except Exception as outage:
                self._warn_of_outage(outage)
            else:
                cause = cause_of(error)
                self._warn_once(name, f"MLflow did not take this run's {name}: {cause}. Metrics are not affected.")
            raise

    def _warn_of_outage(self, error: Exception) -> None:
        where = "" if isinstance(error, BadInput) else f" at {self._server.address}"
        self._warn_once(_METRICS, f"MLflow{where} can't be written to: {cause_of(error)}. Training goes on.")

    def _warn_once(self, name: str, text: str) -> None:
        if self._warned.setdefault(name, text) is text:
            self._audience.warn(text)
