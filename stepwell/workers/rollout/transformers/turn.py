"""A `TurnRequest` and the reply that it has so far."""

import random
from collections.abc import Sequence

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
        self.stream = random.Random(int(request.seed))

    def add(self, token: int, logprob: float) -> Reply | None:
        """Returns the reply if the token ends it."""
        request, prompt_length = self.request, len(self.request.prompt_ids)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        ids = self.tokens[prompt_length:]
        stops = ids[-1] in request.stop_ids or self._stop_strings.end(ids, request.stop_strings)
        if not stops and len(ids) < request.max_new_tokens:
            return None
        return Reply(ids, self._logprobs, "stop" if stops else "length", prompt_length - self.cached_tokens)


def draw(turns: Sequence[Turn], logits: Tensor) -> list[Reply | None]:
    """Samples a token for each turn from its row. The turns have one `sampling`."""
    uniforms = torch.tensor([turn.stream.random() for turn in turns], dtype=torch.float64, device=logits.device)
    tokens, logprobs = sample(logits, uniforms, turns[0].request.sampling)
    return list(map(Turn.add, turns, tokens.tolist(), logprobs.tolist()))
