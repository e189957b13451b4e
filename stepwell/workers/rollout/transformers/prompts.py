"""A request's prompt as the model takes it: tokens, positions and the features of its images."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.errors import RunFailed
from stepwell.workers.models.vision import ImageFeatures, VisionTower
from stepwell.workers.rollout.protocol import Request, TurnRequest

PREFILL_ROW_TOKENS = 4096
"""Most tokens in a forward pass over the prompts of a batch, unless one prompt is longer."""
LEAST_SHARED = 0.1
"""A common start is computed once if that saves this share of the tokens. On a CPU, attention after it costs more."""
RECENT_PROMPTS = 16
"""A trained tower's features are kept for this many prompts, in main memory, until the weights change."""


class Prompt(NamedTuple):
    """Only the features are on the device."""

    ids: Tensor
    positions: Tensor
    """As (tokens), or (3, tokens) where an image's tokens have a time, a height and a width."""
    features: Sequence[ImageFeatures] = ()
    image_tokens: Sequence[Tensor] = ()
    """For each image, the indices of its tokens."""

    @property
    def next_position(self) -> int:
        """That of the reply's first token. With three dimensions, an image takes fewer positions than tokens."""
        return int(self.positions.max()) + 1

    def positions_in(self, span: range) -> Tensor:
        """`span` may reach into the reply."""
        length = len(self.ids)
        later = torch.arange(max(span.start, length), max(span.stop, length)) + (self.next_position - length)
        return torch.cat(
            [self.positions[..., span.start : span.stop], later.expand(*self.positions.shape[:-1], -1)], -1
        )

    def features_in(self, span: range) -> Iterator[ImageFeatures]:
        """The parts of images whose tokens lie in `span`."""
        if span.start >= len(self.ids):
            return
        for image, indices in zip(self.features, self.image_tokens, strict=True):
            start, stop = torch.searchsorted(indices, torch.tensor([span.start, span.stop])).tolist()
            if start < stop:
                deepstack = tuple(each[start:stop] for each in image.deepstack)
                yield ImageFeatures(image.embeddings[start:stop], deepstack, image.grid)

    def cache_keys(self, images: Sequence[bytes]) -> list[int]:
        """The ids, with an image's hash in place of each of its tokens. A hash is negative, so it equals no id."""
        keys: list[int] = self.ids.tolist()
        for image, indices in zip(images, self.image_tokens, strict=True):
            key = ~int.from_bytes(sha256(image).digest())
            for index in indices.tolist():
                keys[index] = key
        return keys


class PromptEncoder:
    """`tower` is None in a run without images. A frozen one has a cache of its own."""

    def __init__(self, tower: VisionTower | None, device: torch.device, *, is_trained: bool) -> None:
        self._tower, self._device, self._is_trained = tower, device, is_trained
        self._encode_trained = lru_cache(RECENT_PROMPTS)(self._encode_to_host)

    def __call__(self, request: Request | TurnRequest) -> Prompt:
        ids = torch.tensor(request.prompt_ids, dtype=torch.long)
        if not self._tower:
            return Prompt(ids, torch.arange(len(ids)))
        if self._is_trained and request.images:
            features = [each.to(self._device) for each in self._encode_trained(tuple(request.images))]
        else:
            features = self._tower.encode(request.images)
        indices, counts = (ids == self._tower.image_token_id).nonzero()[:, 0], [len(f.embeddings) for f in features]
        if len(indices) != sum(counts):
            raise RunFailed(
                f"A prompt has {len(indices)} image tokens, but its {len(counts)} images take {sum(counts)}."
            )
        return Prompt(ids, self._tower.positions(ids, features), features, indices.split(counts) if counts else ())

    def clear_cache(self) -> None:
        """For when the weights change."""
        self._encode_trained.cache_clear()

    def _encode_to_host(self, images: tuple[bytes, ...]) -> list[ImageFeatures]:
        assert self._tower
        return [each.to("cpu") for each in self._tower.encode(images)]


def shared_length(prompts: Sequence[Prompt]) -> int:
    """How many first tokens, such as a system prompt's, to compute once for all. Each prompt keeps its last token."""
    if any(prompt.features for prompt in prompts):  # equal ids may stand for different images
        return 0
    most = min(len(prompt.ids) for prompt in prompts) - 1
    starts = torch.stack([prompt.ids[:most] for prompt in prompts])
    length = int((starts == starts[0]).all(0).cumprod(0).sum())
    return length if length * (len(prompts) - 1) >= LEAST_SHARED * sum(len(prompt.ids) for prompt in prompts) else 0


def prefill_passes(prompts: Sequence[Prompt], *, equal_lengths: bool = False) -> Iterator[slice]:
    """Runs of prompts, each for one forward pass."""
    start = tokens = 0
    for index, prompt in enumerate(prompts):
        length = len(prompt.ids)
        if tokens and (tokens + length > PREFILL_ROW_TOKENS or (equal_lengths and length != len(prompts[start].ids))):
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    yield slice(start, len(prompts))
