"""Has MLflow follow a run. Large files have a thread of their own, so that metrics don't queue behind them."""

from types import TracebackType
from typing import Self

from stepwell.flows.home import tracking_server
from stepwell.flows.reporting.follower import Follower
from stepwell.records.journal import Journal
from stepwell.records.schema import Commit, Validation
from stepwell.records.tracking.mirror import Mirror
from stepwell.records.tracking.system import PERIOD_S
from stepwell.tasks.observer import Observer

_PATIENCE_S = 120
_PATIENCE_WHEN_STOPPED_S = 6


class MlflowView(Observer):
    def __init__(self, journal: Journal, audience: Observer) -> None:
        self._journal, self._audience = journal, audience
        self._mirror = Mirror(journal, tracking_server())
        self._records = Follower(self._mirror.catch_up, self._warn_of_outage, every_s=PERIOD_S)
        self._files = Follower(self._mirror.catch_up_files, every_s=60)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        is_hurried = not isinstance(error, Exception | None)
        self._audience.stage("Finishing the MLflow run")
        is_whole = self._records.close(_PATIENCE_WHEN_STOPPED_S if is_hurried else _PATIENCE_S)
        is_whole &= self._files.close(None if is_whole and not is_hurried else 1)
        if self._mirror.news:
            self._audience.note(self._mirror.news)
        if not is_whole and not is_hurried:
            self._audience.warn(
                f"MLflow lacks part of this run. Once it is back, `stepwell resume {self._journal.quoted}` adds it."
            )

    def committed(self, commit: Commit) -> None:
        self._records.poke()

    def validated(self, validation: Validation) -> None:
        self._records.poke()

    def checkpointed(self, step: int) -> None:
        self._files.poke()

    def _warn_of_outage(self, cause: str) -> None:
        self._audience.warn(f"MLflow can't be written to ({cause}). Training goes on, and it is caught up later.")
