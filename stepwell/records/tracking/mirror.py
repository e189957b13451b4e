"""Copies a journal into one MLflow run. Any part may be repeated: the result is the same."""

import threading
import time
from typing import TYPE_CHECKING, Any

from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal
from stepwell.records.schema import Commit, Seal, Validation
from stepwell.records.tracking.artifacts import mirror_checkpoints
from stepwell.records.tracking.picture import draw
from stepwell.records.tracking.registry import register_model
from stepwell.records.tracking.runs import legal_name, log, open_run
from stepwell.records.tracking.server import TrackingServer
from stepwell.records.tracking.system import SystemMetrics
from stepwell.records.tracking.traces import log_traces

if TYPE_CHECKING:
    from mlflow import MlflowClient

_STEP_TAG = "stepwell.logged_step"
_STATUS = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_REDRAW_S = 300


class Mirror:
    """`catch_up` and `catch_up_files` may each have a thread."""

    _client: "MlflowClient"
    _system: SystemMetrics

    def __init__(self, journal: Journal, server: TrackingServer) -> None:
        self._journal, self._server = journal, server
        self._trace_period = recipe_of(last_start(journal)).logger.mlflow.trace_period
        self._opening = threading.Lock()
        self._run: Any = None
        self._next_commit, self._next_validation = 1, 0
        self._linked: str | None = None
        self._drawn = time.monotonic()
        self.news: str | None = None
        """What became of the final model."""

    def catch_up(self) -> None:
        run_id, journal, end = self._open(), self._journal, self._journal.ending()
        if (link := journal.prefect_links.last()) and link.id != self._linked:
            note = f"[Open this run in Prefect]({link.address}{link.page})"
            log(self._client, run_id, {"mlflow.note.content": note, "prefect.flow_run_id": link.id})
            self._linked = link.id
        while commit := journal.commits.get(self._next_commit):
            self._log_validations(through=commit.step - 1)
            is_traced = self._trace_period and (commit.step == 1 or commit.step % self._trace_period == 0)
            self._log_step("rollouts", commit, journal.seals[commit.step], bool(is_traced))
            log(self._client, run_id, {_STEP_TAG: commit.step})
            self._next_commit += 1
        self._log_validations(through=self._next_commit - 1)
        if end:
            last = journal.commits.last()
            outcome = {"stepwell.fingerprint": last and last.fingerprint, "stepwell.exact": not journal.inexact()}
            log(self._client, run_id, outcome)
            self._client.set_terminated(run_id, _STATUS[end.state], int(end.time * 1000))
        else:
            self._system.sample_if_due()

    def catch_up_files(self) -> None:
        run_id, journal, end = self._open(), self._journal, self._journal.ending()
        if end and end.state == "completed" and journal.commits.last_number():
            self.news = register_model(self._client, self._run, journal)
        if (end or time.monotonic() > self._drawn + _REDRAW_S) and journal.commits.last_number():
            self._client.log_figure(run_id, draw(journal), "overview.png")
            self._drawn = time.monotonic()
        mirror_checkpoints(self._client, self._client.get_run(run_id), journal)

    def _open(self) -> str:
        with self._opening:
            if self._run is None:
                self._client = self._server.connect()
                run = open_run(self._client, self._server, self._journal)
                self._system = SystemMetrics(self._client, run.info.run_id)
                logged = int(run.data.tags.get(_STEP_TAG, 0))
                self._next_commit, self._next_validation = logged + 1, logged
                self._run = run
            return str(self._run.info.run_id)

    def _log_validations(self, through: int) -> None:
        for step in range(self._next_validation, through + 1):
            if validation := self._journal.validations.get(step):
                self._log_step("validation", validation, validation, self._trace_period > 0)
                self._next_validation = step + 1
        self._next_validation = max(self._next_validation, through)

    def _log_step(self, kind: str, record: Commit | Validation, samples: Seal | Validation, is_traced: bool) -> None:
        from mlflow.entities import Metric

        # With the record's own time, MLflow takes a repeated point for the same one.
        run_id, step, stamp = self._run.info.run_id, record.step, int(record.time * 1000)
        self._client.log_batch(run_id, [Metric(legal_name(k), v, stamp, step) for k, v in record.metrics.items()])
        if samples.shown:  # not `log_table`, which lists every file in one tag and fails when that grows too long
            shown = {"samples": [sample.model_dump() for sample in samples.shown]}
            self._client.log_dict(run_id, shown, f"{kind}/step-{step:06d}.json")
        if is_traced:
            log_traces(self._server.uri, self._run, kind, step, record.time, samples.shown)
