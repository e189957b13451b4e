"""Each algorithm's loss, as an `Objective`. A commit's stored settings pick it, so replay needs no recipe."""

from collections.abc import Callable

from stepwell.configs.algorithm import UpdateSettings
from stepwell.configs.loss import LossConfig
from stepwell.workers.training.objectives.base import Objective
from stepwell.workers.training.objectives.grpo import GrpoObjective, TokenLoss

OBJECTIVES: dict[type, Callable[[UpdateSettings, TokenLoss | None], Objective]] = {LossConfig: GrpoObjective}
"""By the class of `UpdateSettings.loss`. The second argument is the user's own `TrainerWorker.loss`, if any."""


def objective_for(settings: UpdateSettings, custom_loss: TokenLoss | None = None) -> Objective:
    return OBJECTIVES[type(settings.loss)](settings, custom_loss)
