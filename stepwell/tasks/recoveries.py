"""Bookkeeping after a repair: who was replaced, and whether the run is still exact."""

import time

from stepwell.configs.recipe import flatten
from stepwell.configs.resuming import ROUNDING
from stepwell.errors import RewardRaised
from stepwell.records.schema import Conditions, Recovery
from stepwell.records.views import write_roster
from stepwell.tasks.run import Run
from stepwell.workers.cluster.fleet import Failure


def record_recoveries(run: Run) -> None:
    """One record for each replaced worker, or one for a fault that cost no worker."""
    failures, step = run.fleet.take_replaced(), run.attempts.step
    if run.attempts.failure and not failures and not isinstance(run.attempts.failure[0], RewardRaised):
        error, noticed = run.attempts.failure
        failures = [Failure(getattr(error, "role", "store"), str(error), noticed)]
    for failure in failures:
        seconds = round(time.monotonic() - failure.noticed, 3)
        run.journal.recoveries.append(Recovery(step=step, role=failure.role, cause=failure.cause, seconds=seconds))
        if not failure.is_bystander:
            run.callbacks.warn(f"step {step}: recovered in {seconds:.1f} s after {failure.cause}.")
    run.attempts.failure = None
    write_roster(run.journal, run.fleet.roster)


def record_conditions(run: Run) -> None:
    """Compares what bit-exact results depend on with what it was before."""
    settings = flatten(run.recipe.model_dump()) | {"policy.train_mb_tokens": run.recipe.policy.micro_batch_tokens}
    facts = run.fleet.trainer.describe() | {k: str(v) for k, v in settings.items() if k.startswith(ROUNDING)}
    if run.algorithm.is_on_policy:
        facts |= {f"generator {name}": value for name, value in run.fleet.generators.as_one.describe().items()}
    before = run.journal.conditions.last()
    known = before.facts if before else {}
    if facts == known:
        return
    changes = [f"{key} was {known[key]} and is {now}" for key, now in facts.items() if known.get(key, now) != now]
    if changes and run.journal.seals.last_number():
        declare_inexact(run, ", ".join(changes), facts)
    elif "False" in (facts["deterministic"], facts.get("generator deterministic")):
        declare_inexact(run, "kernels are not deterministic (policy.deterministic)", facts)
    elif run.recipe.env.has_episodes and facts["generator batch_invariant"] == "False":
        declare_inexact(run, "this generator's replies to episodes depend on their timing", facts)
    else:
        run.journal.conditions.append(Conditions(facts=facts))


def declare_inexact(run: Run, reason: str, facts: dict[str, str] | None = None) -> None:
    before = run.journal.conditions.last()
    run.journal.conditions.append(Conditions(facts=facts or (before.facts if before else {}), inexact=reason))
    run.callbacks.warn(f"{reason}, so the weights may differ from those of an unbroken run.")
