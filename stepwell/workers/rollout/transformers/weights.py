"""A model's parameters, joined and arranged for decoding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from stepwell.workers.models.linear import prepack_weight
from stepwell.workers.rollout.checks import strict_weights


class FusedWeight:
    """Parameters joined along their first dimension. If `is_prepacked`, only `prepacked_linear` can read the value."""

    value: Tensor

    def __init__(self, names: tuple[str, ...], is_prepacked: bool) -> None:
        self.names, self.is_prepacked = names, is_prepacked

    def set(self, parts: list[Tensor]) -> None:
        if self.is_prepacked:
            vars(self).pop("value", None)  # so that the new one can take its memory
            self.value = prepack_weight(torch.cat(parts) if len(parts) > 1 else parts[0])
        elif hasattr(self, "value"):
            torch.cat(parts, out=self.value)
        else:
            self.value = torch.cat(parts)


class FusedWeights:
    """Never holds a second copy of the model, even while it loads a new one."""

    def __init__(self, model: nn.Module, prepack: bool) -> None:
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._shapes = {name: parameter.to("meta") for parameter, name in self._names.items()}
        self._device, self._prepack = next(model.parameters()).device, prepack
        self._weights: dict[tuple[tuple[str, ...], bool], FusedWeight] = {}

    def add(self, *parameters: nn.Parameter, may_prepack: bool = False) -> FusedWeight:
        """Registers `parameters` as one joined weight, which gets its value in `move_from_model`."""
        key = tuple(self._names[parameter] for parameter in parameters), self._prepack and may_prepack
        return self._weights.setdefault(key, FusedWeight(*key))

    def move_from_model(self) -> None:
        def drain() -> Iterator[tuple[str, Tensor]]:
            for parameter, name in self._names.items():
                yield name, parameter.data
                parameter.data = parameter.new_empty(0)

        if unused := self._shapes.keys() - {name for names, _ in self._weights for name in names}:
            raise ValueError(f"{min(unused)} has no place")
        self.load(drain())

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        users = defaultdict(list)  # two, for tied embeddings that the head prepacks
        for weight in self._weights.values():
            for name in weight.names:
                users[name].append(weight)
        waiting: dict[str, Tensor] = {}
        for name, tensor in strict_weights(self._shapes, tensors):
            names = users[name][0].names
            is_last = all(each in waiting or each == name for each in names)
            waiting[name] = tensor.to(self._device, self._shapes[name].dtype, copy=not is_last)
            if is_last:
                parts = [waiting.pop(each) for each in names]
                for weight in users[name]:
                    weight.set(parts)

    def values(self) -> list[Tensor]:
        """Less the prepacked ones, whose memory oneDNN owns."""
        return [weight.value for weight in self._weights.values() if not weight.is_prepacked]
