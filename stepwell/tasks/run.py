"""The driver's handle on a run. Nothing in it is needed to recover: all of that is in the journal."""

import itertools
import time
from collections import defaultdict
from typing import Any

from stepwell.algorithms.schedules import learning_rate
from stepwell.configs.algorithm import UpdateSettings
from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import redact
from stepwell.dataplane.weights import Version
from stepwell.errors import Recoverable
from stepwell.records.checkpoints import Checkpoints
from stepwell.records.journal import Journal
from stepwell.records.plan import last_step, planned_last_step
from stepwell.records.schema import Inputs
from stepwell.records.views import WorkerInfo
from stepwell.tasks.callbacks import CallbackList
from stepwell.workers.cluster.fleet import Fleet


class Run:
    """A plain class on purpose: Prefect walks every element of a dataclass or pydantic argument."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs,
        journal: Journal,
        num_steps: int,
        fleet: Fleet,
        callbacks: CallbackList,
    ) -> None:
        self.recipe, self.inputs, self.journal, self.num_steps = recipe, inputs, journal, num_steps
        self.fleet, self.callbacks = fleet, callbacks
        self.checkpoints = Checkpoints(journal.folder)
        self.step = 0
        """The step that is being worked on."""
        self.attempt = 1
        """Of that step. Retries of its phases count too."""
        self.failure: tuple[Recoverable, float] | None = None
        """What the last attempt failed of and when, until that is repaired."""
        self.published: tuple[Version, str] | None = None
        """The weights in the store, and their prefix."""
        self.broadcast_members: list[WorkerInfo] | None = None
        """The workers that have a broadcast group, if any have."""
        self.next_warning: dict[str, int] = {}
        """The step from which each kind of warning may be given again."""
        self.timings: defaultdict[str, float] = defaultdict(float)
        """Seconds per phase since the last commit."""
        self.last_commit_time = time.monotonic()
        self.tasks: dict[str, Any] = {}
        """Prefect tasks, which hold this run's retry policy."""
        self._writes = itertools.count()

    def begin_step(self, step: int) -> None:
        self.step, self.attempt = step, 1

    def update_settings(self, step: int) -> UpdateSettings:
        policy, horizon = self.recipe.policy, planned_last_step(self.recipe, self.inputs, self.journal)
        return self.recipe.update_settings(learning_rate(policy.optimizer.lr, policy.scheduler, step, horizon))

    def update_last_step(self, committed: int) -> None:
        self.num_steps = last_step(self.recipe, self.inputs, self.journal, committed)

    def fresh_name(self, purpose: str) -> str:
        """A key prefix that no other attempt has used."""
        return f"{purpose}.{self.step}.{self.attempt}.{next(self._writes)}"

    def spend_attempt(self, error: Recoverable) -> bool:
        """Whether the step may be tried again after `error`."""
        limit = self.recipe.recovery.max_attempts
        if self.attempt >= limit:
            return False
        self.attempt += 1
        self.failure = error, time.monotonic()
        cause = redact(error.cause)
        self.callbacks.warn(f"step {self.step}: {cause}. Trying again (attempt {self.attempt} of {limit}).")
        return True
