"""What the training loop asks of an algorithm. The loop, recovery and the records use nothing else of it.

An algorithm's other two parts are its section of the recipe, an `AlgorithmConfig`, and its loss, an `Objective`.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.records.schema import Commit
from stepwell.workers.rollout.groups import Draw

if TYPE_CHECKING:
    from stepwell.tasks.run import Run


class Collected(NamedTuple):
    batch: KVBatchMeta
    """Sealed with all its columns and tags, which must be all that the loss needs: replay reads nothing else.

    Every batch has the columns `row`, `prompt`, `prompt_ids`, `completion` and `completion_ids`, and the tag `group`.
    """
    metrics: dict[str, float]
    rows_used: int
    """How far the data's cursor moves, rows that were drawn and then dropped included."""


class Algorithm(ABC):
    """One object for each driver. Any call may be repeated after a fault, and must then give the same result."""

    is_on_policy: ClassVar[bool]
    """Whether its batches are sampled from the policy, so that each step sends the weights to the generators."""

    def first_draw(self, run: "Run", step: int, version: Version) -> Draw:
        """For an algorithm with episodes: those that `collect` will ask for first, so that they can start earlier."""
        raise NotImplementedError

    @abstractmethod
    def collect(self, run: "Run", step: int, version: Version) -> Collected:
        """Puts the batch of `step` into the data plane, from the rows that `run.plan.train_rows` names."""

    @abstractmethod
    def validate(self, run: "Run", version: Version) -> tuple[KVBatchMeta, dict[str, float]]:
        """Measures `version` on the validation rows. Returns those samples, and the `validation/` metrics."""

    def check_step(self, run: "Run", commit: Commit) -> None:  # noqa: B027 - optional
        """May warn of a run that is unlikely to learn."""

    def check_run(self, run: "Run") -> None:  # noqa: B027 - optional
        """After the last step, may raise `NoSignal`, which keeps the model out of the registry."""
