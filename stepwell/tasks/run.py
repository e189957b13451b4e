"""The driver's handle on a run. Nothing in it is needed to recover: all of that is in the journal."""

from typing import Final

from stepwell.records.checkpoints import Checkpoints
from stepwell.records.plan import Plan
from stepwell.tasks.algorithm import Algorithm
from stepwell.tasks.attempts import Attempts
from stepwell.tasks.callbacks import CallbackList, RareWarnings
from stepwell.tasks.publisher import WeightPublisher
from stepwell.tasks.residency import Residency
from stepwell.tasks.timer import StepTimer
from stepwell.tasks.trainer_status import TrainerStatus
from stepwell.workers.cluster.fleet import Fleet


class Run:
    """Fixed after start-up. What changes belongs to one of its parts, such as `plan`, `fleet` or `attempts`.

    A plain class on purpose: Prefect walks every element of a dataclass or pydantic argument.
    """

    def __init__(self, plan: Plan, algorithm: Algorithm, fleet: Fleet, callbacks: CallbackList) -> None:
        self.plan: Final = plan
        self.recipe: Final = plan.recipe
        self.inputs: Final = plan.inputs
        self.journal: Final = plan.journal
        self.checkpoints: Final = Checkpoints(plan.journal.folder)
        self.algorithm: Final = algorithm
        self.lag: Final = plan.recipe.algorithm.lag
        self.fleet: Final = fleet
        self.callbacks: Final = callbacks
        self.attempts: Final = Attempts(plan.recipe.recovery.max_attempts, callbacks)
        self.warnings: Final = RareWarnings(callbacks, lambda: self.attempts.step)
        self.timer: Final = StepTimer()
        self.trainer_status: Final = TrainerStatus()
        self.residency: Final = Residency(fleet, self.timer)
        self.publisher: Final = WeightPublisher(fleet, self.residency, self.attempts, callbacks)
