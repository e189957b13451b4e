"""The start of a conversation about a row of the data."""

from typing import NamedTuple

from stepwell.configs.recipe import Recipe
from stepwell.environments.messages import Messages
from stepwell.environments.prompts import Prompter
from stepwell.environments.rows import Row
from stepwell.errors import RunFailed


class Opening(NamedTuple):
    text: str
    ids: list[int]
    reply_prefix: str


def with_system_prompt(recipe: Recipe, row: Row, prompt: str | Messages) -> Messages:
    """The prompt as messages, after the dataset's system prompt unless it has one of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    system_prompt = next(each.system_prompt for each in recipe.data.datasets if each.name == row.dataset)
    is_added = system_prompt is not None and messages[0]["role"] != "system"
    return [{"role": "system", "content": system_prompt}] * is_added + messages


def open_conversation(prompter: Prompter, recipe: Recipe, row: Row, prompt: str | Messages, where: str) -> Opening:
    messages, limit = with_system_prompt(recipe, row, prompt), recipe.policy.max_total_sequence_length
    text = prompter.render(messages, None)
    if (length := prompter.lengths([text], limit)[0]) >= limit:
        raise RunFailed(f"{where}: the prompt has {length} tokens. Raise policy.max_total_sequence_length.")
    return Opening(text, prompter.encode([text])[0], prompter.reply_prefix(messages, None))
