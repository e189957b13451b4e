"""SFT's objective: the mean negative logprob of the trained tokens."""

from torch import Tensor

from stepwell.workers.training.objectives.base import MicroBatch, Objective
from stepwell.workers.training.sample import SampleMeta


class SftObjective(Objective):
    def weigh(self, samples: dict[int, SampleMeta]) -> dict[int, float]:
        return dict.fromkeys(samples, 1 / sum(each.generated for each in samples.values()))

    def loss(self, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return -batch.logprobs, {}
