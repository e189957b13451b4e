"""A `TurnRequest` and the reply that it has so far."""

import random

import torch
from torch import Tensor

from stepwell.algorithms.sampling import sample
from stepwell.workers.rollout.protocol import Reply, TurnRequest
from stepwell.workers.rollout.stops import StopStrings


class Turn:
    def __init__(self, request: TurnRequest, stop_strings: StopStrings) -> None:
        self.request, self._stop_strings = request, stop_strings
        self.tokens = [int(token) for token in request.prompt_ids]
        """The prompt and the reply."""
        self.cached_tokens = 0
        self._logprobs: list[float] = []
        self._stream = random.Random(int(request.seed))

    def draw(self, logits: Tensor) -> Reply | None:
        """Samples a token from one row of logits, and returns the reply if that ends it.

        The row is sampled alone, since the kernels' rounding can depend on its place in a batch.
        """
        request, prompt_length = self.request, len(self.request.prompt_ids)
        uniform = torch.tensor([self._stream.random()], dtype=torch.float64, device=logits.device)
        token, logprob = sample(logits[None], uniform, request.sampling)
        self.tokens.append(int(token))
        self._logprobs.append(float(logprob))
        ids = self.tokens[prompt_length:]
        stops = ids[-1] in request.stop_ids or self._stop_strings.end(ids, request.stop_strings)
        if not stops and len(ids) < request.max_new_tokens:
            return None
        return Reply(ids, self._logprobs, "stop" if stops else "length", prompt_length - self.cached_tokens)
