"""What a generation engine provides."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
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
    images: Sequence[bytes] = ()
    """The files of the images whose tokens are in the prompt, in order."""


@dataclass(frozen=True)
class TurnRequest:
    """One reply of an episode."""

    prompt_ids: Sequence[int]
    seed: int
    max_new_tokens: int
    sampling: SamplingConfig | None
    """None is greedy."""
    stop_ids: Collection[int]
    stop_strings: tuple[str, ...] = ()
    """Besides the recipe's."""
    images: Sequence[bytes] = ()
    """As a `Request`'s."""


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    """Includes the stop token, if one ended the reply."""
    logprobs: list[float]
    """Each token's logprob under the distribution that it was drawn from, or when greedy under the model's own."""
    finish_reason: Literal["stop", "length"]
    computed_tokens: int = field(default=0, compare=False)
    """For a `TurnRequest`: how many of the prompt's tokens were computed for it, and not found in the cache."""


class GeneratorBackend(Protocol):
    """Calls may come from several threads, but one at a time. While a `TurnRequest` is unfinished, only `add_request`,
    `abort_request`, `step` and `describe` are called.
    """

    def generate(
        self, requests: Sequence[Request], sampling: SamplingConfig | None, stop_ids: Collection[int]
    ) -> list[list[Reply]]:
        """Each request's replies, in the order of its seeds. `sampling=None` is greedy."""

    def add_request(self, name: int, request: TurnRequest) -> None:
        """Queues a request, however many there are, to be decoded with the weights in use."""

    def abort_request(self, name: int) -> None: ...

    def step(self) -> dict[int, Reply]:
        """Does a little work on the unfinished requests, and returns the replies that ended.

        Their tokens stay in the KV cache while there is room, for any later request that starts with them.
        """

    def keep_weights(self, name: int) -> None:
        """Keeps the weights in use as `name`, so that loading or using others does not lose them."""

    def use_weights(self, name: int) -> None:
        """Goes back to kept weights. No cache of one set of weights ever serves another."""

    def drop_weights(self, name: int) -> None:
        """Frees what was kept. If these are the weights in use, they stay in use."""

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Copies in every parameter, or with LoRA every adapter, keeping no tensor or cache.

        After an error the state is undefined.
        """

    def open_routes(self, routes: Sequence[Route]) -> None:
        """Connects each of its tensor-parallel ranks to the trainer."""

    def receive_weights(self, version: str) -> None:
        """As `load_weights`, with each rank taking the tensors from its own route.

        A generator of single replies may compute straight from the trainer's shared memory, and copy nothing.
        """

    def has_lost_weights(self) -> bool:
        """Whether the trainer has begun to overwrite the shared memory that the weights in use are in."""

    def sleep(self) -> None:
        """Frees the GPU, and drops what `load_weights` sets. None are kept then. It may already be asleep."""

    def wake(self, *, with_cache: bool) -> None:
        """Allocates the weights, which must then be loaded, and `with_cache` the KV cache too."""

    def describe(self) -> dict[str, str]:
        """What bit-identical results depend on, with `deterministic` and `batch_invariant` as "True" or "False".

        With `batch_invariant`, the bits of a `TurnRequest`'s reply depend neither on other requests nor on the cache.
        """
