"""The model as the generator holds it."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedModel

from stepwell.workers.models.lora import trained_parameters
from stepwell.workers.models.packed import Attend, hidden_states
from stepwell.workers.rollout.checks import strict_weights


class ModelRunner(Protocol):
    def hidden_states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The input of the head, for a flat row of tokens."""

    def head(self, hidden: Tensor) -> Tensor: ...

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Copies each trained weight, under its name in transformers, before it asks for the next."""

    def weights(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that `load` fills, and the frozen ones."""


class PlainRunner:
    """A `ModelRunner` that is the transformers model itself."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def hidden_states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return hidden_states(self._model, ids, positions, attend)

    def head(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        parameters = trained_parameters(self._model)
        for name, tensor in strict_weights(parameters, tensors):
            parameters[name].copy_(tensor)

    def weights(self) -> tuple[list[Tensor], list[Tensor]]:
        trained = trained_parameters(self._model)
        return list(trained.values()), [each for name, each in self._model.named_parameters() if name not in trained]
