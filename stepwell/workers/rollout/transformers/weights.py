"""A model's parameters, joined and arranged for decoding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stepwell.workers.models.linear import prepack_weight
from stepwell.workers.models.lora import trained_parameters
from stepwell.workers.models.parts import tower_modules
from stepwell.workers.rollout.checks import strict_weights


class FusedWeight:
    """Parameters joined along their first dimension. If `is_prepacked`, only `prepacked_linear` can read the value."""

    value: Tensor

    def __init__(self, parts: dict[str, Tensor], device: torch.device, is_prepacked: bool) -> None:
        """`parts` give only shapes and types."""
        first, self._device, self.is_prepacked = next(iter(parts.values())), device, is_prepacked
        self._shape, self._dtype = (sum(map(len, parts.values())), *first.shape[1:]), first.dtype
        ends = accumulate(map(len, parts.values()))
        self.rows = {name: slice(end - len(part), end) for (name, part), end in zip(parts.items(), ends, strict=True)}
        self._filled: set[str] = set()
        self._plain: Tensor | None = None

    def set(self, name: str, part: Tensor) -> None:
        """Copies a part once. The value is complete when each has been set."""
        if self.is_prepacked and len(self.rows) == 1:
            self._prepack(part.to(self._device, self._dtype))
            return
        if self._plain is None:
            self._plain, self._filled = self._empty(), set()
        self._plain[self.rows[name]].copy_(part)
        self._filled.add(name)
        if not self.is_prepacked:
            self.value = self._plain
        elif len(self._filled) == len(self.rows):
            self._prepack(self._plain)
            self._plain = None

    def borrow(self, parts: Sequence[Tensor]) -> None:
        """Reads the parts where they are, if they lie as they would in a copy. It never writes to them."""
        if self.is_prepacked or (parts[0].device, parts[0].dtype) != (self._device, self._dtype) or not _adjoin(parts):
            for name, part in zip(self.rows, parts, strict=True):
                self.set(name, part)
        else:
            self.value, self._plain = parts[0].as_strided(self._shape, parts[0].stride()), None

    def allocate(self) -> None:
        """Gives it memory with any content, unless oneDNN does that."""
        if not self.is_prepacked:
            self.use(self._empty())

    def use(self, value: Tensor) -> None:
        self.value, self._plain = value, None if self.is_prepacked else value

    def detach(self) -> None:
        """Makes `set` fill a new tensor."""
        self._plain = None

    def discard_parts(self) -> None:
        """Of a load that failed halfway."""
        self._filled = set()

    def _empty(self) -> Tensor:
        return torch.empty(self._shape, dtype=self._dtype, device=self._device)

    def _prepack(self, plain: Tensor) -> None:
        vars(self).pop("value", None)  # so that the new one can take its memory
        self.value = prepack_weight(plain)


class ModuleWeight:
    """A trained parameter that stays in its module, with the methods of a `FusedWeight`."""

    is_prepacked = False

    def __init__(self, name: str, parameter: nn.Parameter) -> None:
        self.rows, self._parameter = {name: slice(None)}, parameter

    @property
    def value(self) -> Tensor:
        return self._parameter.data

    def set(self, name: str, part: Tensor) -> None:
        self.value.copy_(part)

    def borrow(self, parts: Sequence[Tensor]) -> None:
        """Copies, since nothing says that a module's own code never writes to its parameters."""
        self.value.copy_(parts[0])

    def use(self, value: Tensor) -> None:
        self._parameter.data = value

    def detach(self) -> None:
        self.use(torch.empty_like(self.value))


class FusedWeights:
    """Never holds a second copy of the model, even while it loads a new one. A vision tower keeps its parameters."""

    def __init__(self, model: PreTrainedModel, device: torch.device, prepack: bool) -> None:
        trained, tower = trained_parameters(model), tuple(f"{name}." for name in tower_modules(model))
        self._names = {parameter: name for name, parameter in trained.items() if not name.startswith(tower)}
        self._shapes = {name: parameter.detach().to("meta") for name, parameter in trained.items()}
        self._device, self._prepack = device, prepack
        self._weights: dict[tuple[tuple[str, ...], bool], FusedWeight] = {}
        self._tower = [ModuleWeight(name, parameter) for name, parameter in trained.items() if name.startswith(tower)]
        self.frozen: list[Tensor] = [each for name, each in model.named_parameters() if name not in trained]

    def __iter__(self) -> Iterator[FusedWeight | ModuleWeight]:
        return chain(self._weights.values(), self._tower)

    def add(self, *parameters: nn.Parameter, may_prepack: bool = False) -> FusedWeight:
        """Registers `parameters` as one joined weight, which gets its value in `move_from_model`."""
        key = tuple(self._names[parameter] for parameter in parameters), self._prepack and may_prepack
        parts = {name: self._shapes[name] for name in key[0]}
        return self._weights.setdefault(key, FusedWeight(parts, self._device, key[1]))

    def move_from_model(self) -> None:
        """From a skeleton it takes nothing, and the weights must be loaded before they are used."""

        def drain() -> Iterator[tuple[str, Tensor]]:
            for parameter, name in self._names.items():
                yield name, parameter.data
                parameter.data = parameter.new_empty(0)
            yield from ((name, weight.value) for weight in self._tower for name in weight.rows)

        if unused := self._shapes.keys() - {name for weight in self for name in weight.rows}:
            raise ValueError(f"{min(unused)} has no place")
        if any(parameter.is_meta for parameter in self._names):
            for weight in self._weights.values():
                weight.allocate()
        else:
            self.load(drain())

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for fused in self._weights.values():
            fused.discard_parts()
        users = defaultdict(list)  # two, for tied embeddings that the head prepacks
        for weight in self:
            for name in weight.rows:
                users[name].append(weight)
        for name, tensor in strict_weights(self._shapes, tensors):
            for weight in users[name]:
                weight.set(name, tensor)

    def borrow(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """As `load`, but the tensors must stay as they are for as long as these weights are used."""
        parts = dict(strict_weights(self._shapes, tensors))
        for weight in self:
            weight.borrow([parts[name] for name in weight.rows])

    def values(self) -> list[Tensor]:
        """Less the prepacked ones, whose memory oneDNN owns."""
        return [weight.value for weight in self if not weight.is_prepacked]


def _adjoin(parts: Sequence[Tensor]) -> bool:
    """Whether each part begins where the one before it ends, in one storage."""
    return all(part.is_contiguous() for part in parts) and all(
        one.data_ptr() + one.nbytes == other.data_ptr() and one.untyped_storage() is other.untyped_storage()
        for one, other in pairwise(parts)
    )
