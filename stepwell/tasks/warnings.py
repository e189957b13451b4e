"""Warns of a run that goes on, but is unlikely to learn."""

from stepwell.records.no_signal import EQUAL_REWARDS, UNSCORABLE
from stepwell.records.schema import Commit
from stepwell.tasks.run import Run

MISMATCH_LIMIT = 1.05
STREAK = 10
_UNSCORABLE_LIMIT = 0.5
_STEPS_BETWEEN_WARNINGS = 50
_STREAKS = {
    "train/zero_signal_groups": (
        1.0,
        f"no group has had unequal rewards, so nothing is learnt. {EQUAL_REWARDS}",
    ),
    "train/truncation_rate": (
        0.95,
        "nearly all replies have been cut off. Raise policy.generation.max_new_tokens and "
        "policy.max_total_sequence_length, or ask for shorter replies.",
    ),
}


def warn_if_unwell(run: Run, commit: Commit) -> None:
    if (mismatch := commit.metrics.get("train/token_mult_prob_error", 1)) > MISMATCH_LIMIT:
        is_corrected = commit.settings.loss.use_importance_sampling_correction
        remedy = "Importance weights correct it" if is_corrected else "Set loss_fn.use_importance_sampling_correction"
        cause = "a lower policy.optimizer.lr" if run.recipe.grpo.async_grpo.enabled else "policy.precision=float32"
        text = f"sampler and trainer disagree: train/token_mult_prob_error is {mismatch:.3g}, above {MISMATCH_LIMIT}."
        warn_now_and_then(run, "mismatch", f"{text} {remedy}; {cause} narrows it.")
    for name, (limit, text) in _STREAKS.items():
        steps = range(commit.step, commit.step - STREAK, -1)
        if commit.step >= STREAK and all(run.journal.metrics_of(n).get(name, 0) >= limit for n in steps):
            warn_now_and_then(run, name, f"for {STREAK} steps, {text}")
    if timed_out := commit.metrics.get("train/timeout_rate"):
        text = f"{timed_out:.0%} of the replies are unscorable, because a reward took longer than env.timeout_s."
        warn_now_and_then(run, "timeouts", text)
    if (refused := commit.metrics.get("train/unscorable_rate", 0) - (timed_out or 0)) >= _UNSCORABLE_LIMIT:
        warn_now_and_then(run, "unscorable", f"{refused:.0%} of the replies are unscorable. {UNSCORABLE}")


def warn_now_and_then(run: Run, kind: str, text: str) -> None:
    if run.step >= run.next_warning.get(kind, 0):
        run.next_warning[kind] = run.step + _STEPS_BETWEEN_WARNINGS
        run.callbacks.warn(f"step {run.step}: {text}")
