"""Copies a journal into one MLflow run. Any part may be repeated: the result is the same."""

import json
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stepwell.environments.sources import Split
from stepwell.records.episode_traces import episodes_folder, read_traces
from stepwell.records.identity import last_start, recipe_as_run, recipe_of
from stepwell.records.journal import Journal
from stepwell.records.schema import Commit, ShownSample, Validation
from stepwell.records.thumbnails import MAX_SHOWN, thumbnail
from stepwell.records.tracking.artifacts import RunArtifacts, new_artifact
from stepwell.records.tracking.notes import link_to_prefect
from stepwell.records.tracking.picture import draw
from stepwell.records.tracking.registry import register_model
from stepwell.records.tracking.runs import end_run, legal_name, log
from stepwell.records.tracking.system import SystemMetrics
from stepwell.records.tracking.tables import SampleTables
from stepwell.records.tracking.traces import log_traces

if TYPE_CHECKING:
    from mlflow import MlflowClient

_METRICS_TAG, _SAMPLES_TAG, _TRACES_TAG = "stepwell.logged_step", "stepwell.samples_step", "stepwell.traced_step"
"""The last step that each part has logged."""
_REDRAW_S = 300
_STEPS_PER_WRITE = 20
"""A request costs MLflow as much as a hundred points do, so steps that are waiting go together."""


class Mirror:
    """Each `log_` method brings one part up to date. It needs none of the others, and may have a thread of its own."""

    def __init__(self, client: "MlflowClient", run: Any, journal: Journal) -> None:
        self._client, self._run, self._run_id, self._journal = client, run, run.info.run_id, journal
        self._trace_period = recipe_of(last_start(journal)).logger.mlflow.trace_period
        # A run of stepwell 0.1.0 has one tag for all three.
        tags, logged = run.data.tags, run.data.tags.get(_METRICS_TAG, 0)
        self._logged = {tag: int(tags.get(tag, logged)) for tag in (_METRICS_TAG, _SAMPLES_TAG, _TRACES_TAG)}
        log(client, self._run_id, self._logged)
        self._next_validation = dict(self._logged)
        self._system, self._artifacts = SystemMetrics(client, self._run_id), RunArtifacts(client, run)
        self._linked, self._drawn = 0, time.monotonic()
        self._done: set[str] = set()
        """What this driver need log only once."""
        self.registration: str | None = None
        """The message that says how the final model was registered, and whether it was promoted."""

    def check_reachable(self) -> None:
        self._client.get_run(self._run_id)

    def log_metrics(self) -> None:
        """Logs metrics, the link to Prefect and system metrics, and at the end the run's final tags and status."""
        journal, end = self._journal, self._journal.ending()
        self._advance(_METRICS_TAG, self._log_points)
        if (links := journal.prefect_links.last_number()) != self._linked:
            link_to_prefect(self._client, self._run_id, journal)
            self._linked = links
        if not end:
            self._system.sample_if_due()
        elif not self.has_ended:
            last = journal.commits.last()
            outcome = {"stepwell.fingerprint": last and last.fingerprint, "stepwell.exact": not journal.inexact()}
            log(self._client, self._run_id, outcome)
            end_run(self._client, self._run_id, end)
            self._done.add("end")

    @property
    def has_ended(self) -> bool:
        return "end" in self._done

    def log_traces(self) -> None:
        if self._trace_period:
            end = self._journal.ending()
            self._advance(_TRACES_TAG, self._log_traces, lambda step: step == 1 or step % self._trace_period == 0)
            if end and "last trace" not in self._done and (last := self._journal.commits.last()):
                self._trace(last)
                self._done.add("last trace")

    def log_small_files(self) -> None:
        client, journal, end = self._client, self._journal, self._journal.ending()
        if "recipe" not in self._done:
            client.log_artifact(self._run_id, str(journal.recipe_file))
            self._done.add("recipe")
        self._advance(_SAMPLES_TAG, self._log_samples)
        is_due = "last picture" not in self._done and (end or time.monotonic() > self._drawn + _REDRAW_S)
        if is_due and journal.commits.last_number():
            with new_artifact(client, self._run_id, journal, "overview.png") as file:
                draw(journal).savefig(file)
            self._drawn = time.monotonic()
            if end:
                self._done.add("last picture")

    def log_checkpoints(self) -> None:
        self._artifacts.mirror_checkpoints(self._journal)

    def log_model(self) -> None:
        end = self._journal.ending()
        if not self.registration and end and end.state == "completed" and self._journal.commits.last_number():
            self.registration = register_model(self._client, self._run, self._artifacts, self._journal)

    def _advance(
        self, tag: str, write: Callable[[Sequence[Commit | Validation]], None], is_wanted: Callable[[int], bool] = bool
    ) -> None:
        """Writes every validation, and every wanted commit, that is newer than the tag says and not damaged."""
        journal, has_next = self._journal, True
        while has_next:
            step, next_validation, records = self._logged[tag], self._next_validation[tag], list[Commit | Validation]()
            for _ in range(_STEPS_PER_WRITE):
                # The commit is read first: once it exists, so does any validation of the step before it.
                has_next = step + 1 in journal.commits
                if step >= next_validation and (validation := journal.validations.intact(step)):
                    records.append(validation)
                    next_validation = step + 1
                if not has_next:
                    break
                step += 1
                if is_wanted(step) and (commit := journal.commits.intact(step)):
                    records.append(commit)
            if records:
                write(records)
                self._client.set_tag(self._run_id, tag, step)
            self._logged[tag], self._next_validation[tag] = step, next_validation

    def _log_points(self, records: Sequence[Commit | Validation]) -> None:
        from mlflow.entities import Metric

        # With the record's own time, MLflow takes a repeated point for the same one.
        points = [
            Metric(legal_name(name), value, int(record.time * 1000), record.step)
            for record in records
            for name, value in record.metrics.items()
        ]
        self._client.log_batch(self._run_id, points)

    def _log_samples(self, records: Sequence[Commit | Validation]) -> None:
        for record in records:
            kind, samples = self._samples_of(record)
            path = f"{kind}/step-{record.step:06d}.json"
            if samples and self._tables:
                self._tables.log(path, samples)
            elif samples:  # not `log_table`, which lists every file in one tag and fails when that grows too long
                shown = {"samples": [sample.model_dump(exclude={"images"}) for sample in samples]}
                with new_artifact(self._client, self._run_id, self._journal, path) as file:
                    file.write_text(json.dumps(shown, indent=2))

    @cached_property
    def _tables(self) -> SampleTables | None:
        has_images = recipe_as_run(last_start(self._journal)).policy.vision.enabled
        return SampleTables(self._client, self._run_id, self._journal) if has_images else None

    def _log_traces(self, records: Sequence[Commit | Validation]) -> None:
        for record in records:
            self._trace(record)

    def _trace(self, record: Commit | Validation) -> None:
        kind, samples = self._samples_of(record)
        split: Split = "validation" if isinstance(record, Validation) else "train"
        folder = episodes_folder(self._journal.folder, split, record.step)
        episodes = read_traces(folder, only={sample.episode for sample in samples})
        names = {name for sample in samples for name in sample.images[:MAX_SHOWN]}
        images = {name: file.read_bytes() for name in names if (file := thumbnail(self._journal, name))}
        log_traces(self._client.tracking_uri, self._run, kind, record.step, record.time, samples, episodes, images)

    def _samples_of(self, record: Commit | Validation) -> tuple[str, list[ShownSample]]:
        if isinstance(record, Validation):
            return "validation", record.shown
        seal = self._journal.seals.intact(record.step)
        return "rollouts", seal.shown if seal else []
