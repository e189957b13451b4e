"""The trainer of a DPO evaluation, in which the starting model is only the reference."""

from dataclasses import replace

from stepwell.records.schema import ModelInfo
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.actors.trainer import TrainerWorker


class EvaluatedTrainer(TrainerWorker):
    """Loads the model that the recipe's `extra` describes."""

    def __init__(self, setup: WorkerSetup) -> None:
        model = ModelInfo.model_validate(setup.recipe.extra)
        super().__init__(replace(setup, inputs=setup.inputs.model_copy(update={"model": model})))
