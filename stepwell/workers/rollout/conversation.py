"""Samples replies, turn by turn where an environment or a tool responds. Sampled ids are only added to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stepwell.algorithms.seeds import derive_seed
from stepwell.configs.recipe import Recipe
from stepwell.environments.episodes import Episode
from stepwell.environments.messages import Messages
from stepwell.environments.prompts import Prompter
from stepwell.workers.rollout.protocol import Reply, Request


@dataclass
class Conversation:
    prompt_ids: list[int]
    seed: int
    episode: Episode
    ids: list[int] = field(default_factory=list)
    """All that follows the prompt. It ends with the model's last token."""
    logprobs: list[float] = field(default_factory=list)
    is_generated: list[bool] = field(default_factory=list)
    turns: Messages = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "stop"

    @property
    def replies(self) -> list[str]:
        return [turn["content"] for turn in self.turns if turn["role"] == "assistant"]

    def extend(self, ids: list[int], logprobs: list[float] | None) -> None:
        self.ids += ids
        self.logprobs += logprobs or [0.0] * len(ids)
        self.is_generated += [logprobs is not None] * len(ids)


def converse(
    groups: Sequence[Sequence[Conversation]],
    generate: Callable[[list[Request]], list[list[Reply]]],
    prompter: Prompter,
    recipe: Recipe,
) -> None:
    policy = recipe.policy

    def room(conversation: Conversation) -> int:
        return policy.max_total_sequence_length - len(conversation.prompt_ids) - len(conversation.ids)

    for turn in range(1, recipe.grpo.max_rollout_turns + 1):
        requests = [
            Request(
                group[0].prompt_ids + group[0].ids,
                [each.seed if turn == 1 else derive_seed(each.seed, "turn", turn) for each in group],
                min(policy.generation.max_new_tokens, room(group[0])),
            )
            for group in groups
        ]
        replies = [reply for group in generate(requests) for reply in group]
        going_on = []
        for conversation, reply in zip((each for group in groups for each in group), replies, strict=True):
            conversation.extend(reply.ids, reply.logprobs)
            conversation.turns.append({"role": "assistant", "content": prompter.decode(reply.ids)})
            if reply.finish_reason == "length":  # in any turn
                conversation.finish_reason = "length"
            answer = conversation.episode.step(conversation.turns[-1]["content"])
            if answer and turn < recipe.grpo.max_rollout_turns:
                if (ids := prompter.continuation(answer, reply.ids[-1], room(conversation))) is not None:
                    conversation.extend(ids, None)
                    conversation.turns += answer
                    going_on.append([conversation])
                else:
                    conversation.finish_reason = "length"
        if not (groups := going_on):
            return
