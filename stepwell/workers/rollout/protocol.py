"""What a generation engine provides."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from stepwell.configs.policy import SamplingConfig
from stepwell.workers.transfer.routes import Route


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    seeds: Sequence[int]
    """One seed per reply. A reply's random stream depends on nothing else."""
    max_new_tokens: int


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    """Includes the stop token, if one ended the reply."""
    logprobs: list[float]
    """Each token's logprob under the distribution that it was drawn from, or when greedy under the model's own."""
    finish_reason: Literal["stop", "length"]


class GeneratorBackend(Protocol):
    def generate(
        self, requests: Sequence[Request], sampling: SamplingConfig | None, stop_ids: Collection[int]
    ) -> list[list[Reply]]:
        """Each request's replies, in the order of its seeds. `sampling=None` is greedy."""

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Copies in every parameter, or with LoRA every adapter, keeping no tensor or cache.

        After an error the state is undefined.
        """

    def open_routes(self, routes: Sequence[Route]) -> None:
        """Connects each of its tensor-parallel ranks to the trainer."""

    def receive_weights(self, version: str) -> None:
        """As `load_weights`, with each rank taking the tensors from its own route."""

    def sleep(self) -> None:
        """Frees the GPU, and drops what `load_weights` sets. Does nothing if it already sleeps."""

    def wake(self, *, with_cache: bool) -> None:
        """Allocates the weights, which must then be loaded, and `with_cache` the KV cache too."""

    def describe(self) -> dict[str, str]:
        """What bit-identical results depend on, with `deterministic` as "True" or "False"."""
