"""Tells whether a run learnt anything."""

from stepwell.configs.recipe import Recipe
from stepwell.errors import RunFailed
from stepwell.records.journal import Journal
from stepwell.records.schema import End

_OPENING = "no step had any signal"
UNSCORABLE = (
    "A reply is unscorable when a reward returns None. If None means that a row is for another function, as in TRL, "
    "set `on_none: skip` on each such reward."
)
EQUAL_REWARDS = (
    "See the replies with `stepwell rollouts`. If all are wrong, give partial credit or easier prompts; if all are "
    "right, harder ones; or raise grpo.num_generations_per_prompt."
)
_FILTERED = (
    "grpo.overlong_filtering leaves out the replies that were cut off, which was all of them. Raise "
    "policy.generation.max_new_tokens."
)
_MASKED = "grpo.seq_logprob_error_threshold masked every reply. Raise it."


class NoSignal(RunFailed):
    """Resuming would only repeat it, since the batches are sealed with their rewards."""


def refuse_a_run_without_signal(journal: Journal, recipe: Recipe) -> None:
    """A fork is judged by its own steps."""
    parent, steps = journal.header().parent, []
    for step in range(journal.commits.last_number(), parent.step if parent else 0, -1):
        steps.append(metrics := journal.metrics_of(step))
        # A loss of the user's own needs no advantages. A KL term alone has a gradient, but teaches nothing.
        has_cause = metrics.get("train/zero_signal_groups", 0) < 1 or recipe.policy.worker_extension_cls
        if has_cause and metrics.get("train/grad_norm") != 0:
            return

    def always(name: str) -> bool:
        return all(metrics.get(f"train/{name}") == 1 for metrics in steps)

    if steps:
        causes = {
            f"No reply could be scored. {UNSCORABLE}": always("unscorable_rate"),
            _FILTERED: recipe.grpo.overlong_filtering and always("truncation_rate"),
            _MASKED: always("mismatch_masked_rate"),
            f"No group had unequal rewards. {EQUAL_REWARDS}": always("zero_signal_groups"),
        }
        cause = next((text for text, applies in causes.items() if applies), "The gradient was always 0.")
        raise NoSignal(
            f"{_OPENING}, so the model learnt nothing, and is not registered.\n{cause}\n"
            "Then start a new run: this one's batches keep the rewards that they have."
        )


def had_no_signal(end: End) -> bool:
    return end.message.startswith(_OPENING)
