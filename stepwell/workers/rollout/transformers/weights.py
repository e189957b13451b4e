"""A model's parameters, joined and arranged for decoding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn

from stepwell.workers.models.linear import prepack_weight
from stepwell.workers.rollout.checks import strict_weights


class FusedWeight:
    """Parameters joined along their first dimension. If `is_prepacked`, only `prepacked_linear` can read the value."""

    value: Tensor

    def __init__(self, parts: dict[str, Tensor], device: torch.device, is_prepacked: bool) -> None:
        """`parts` give only shapes and types."""
        self._joined, self._device, self.is_prepacked = torch.cat(list(parts.values())), device, is_prepacked
        ends = accumulate(map(len, parts.values()))
        self.rows = {name: slice(end - len(part), end) for (name, part), end in zip(parts.items(), ends, strict=True)}
        self._filled: set[str] = set()
        self._plain: Tensor | None = None

    def set(self, name: str, part: Tensor) -> None:
        """Copies a part once. The value is complete when each has been set."""
        if self.is_prepacked and len(self.rows) == 1:
            self._prepack(part.to(self._device, self._joined.dtype))
            return
        if self._plain is None:
            self._plain, self._filled = torch.empty_like(self._joined, device=self._device), set()
        self._plain[self.rows[name]].copy_(part)
        self._filled.add(name)
        if not self.is_prepacked:
            self.value = self._plain
        elif len(self._filled) == len(self.rows):
            self._prepack(self._plain)
            self._plain = None

    def use(self, value: Tensor) -> None:
        self.value, self._plain = value, None if self.is_prepacked else value

    def detach(self) -> None:
        """Makes `set` fill a new tensor."""
        self._plain = None

    def discard_parts(self) -> None:
        """Of a load that failed halfway."""
        self._filled = set()

    def _prepack(self, plain: Tensor) -> None:
        vars(self).pop("value", None)  # so that the new one can take its memory
        self.value = prepack_weight(plain)


class FusedWeights:
    """Never holds a second copy of the model, even while it loads a new one."""

    def __init__(self, model: nn.Module, prepack: bool) -> None:
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._shapes = {name: parameter.detach().to("meta") for parameter, name in self._names.items()}
        self._device, self._prepack = next(model.parameters()).device, prepack
        self._weights: dict[tuple[tuple[str, ...], bool], FusedWeight] = {}

    def __iter__(self) -> Iterator[FusedWeight]:
        return iter(self._weights.values())

    def add(self, *parameters: nn.Parameter, may_prepack: bool = False) -> FusedWeight:
        """Registers `parameters` as one joined weight, which gets its value in `move_from_model`."""
        key = tuple(self._names[parameter] for parameter in parameters), self._prepack and may_prepack
        parts = {name: self._shapes[name] for name in key[0]}
        return self._weights.setdefault(key, FusedWeight(parts, self._device, key[1]))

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
            weight.discard_parts()
            for name in weight.rows:
                users[name].append(weight)
        for name, tensor in strict_weights(self._shapes, tensors):
            for weight in users[name]:
                weight.set(name, tensor)

    def values(self) -> list[Tensor]:
        """Less the prepacked ones, whose memory oneDNN owns."""
        return [weight.value for weight in self._weights.values() if not weight.is_prepacked]
