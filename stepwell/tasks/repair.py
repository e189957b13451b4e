"""Bookkeeping after a repair: who was replaced, and whether the run is still exact."""

import time

from stepwell.configs.recipe import flatten
from stepwell.errors import RewardRaised
from stepwell.records.identity import ROUNDING
from stepwell.records.schema import Conditions, Recovery
from stepwell.records.views import write_roster
from stepwell.tasks.run import Run
from stepwell.workers.cluster.fleet import Loss


def note_recoveries(run: Run) -> None:
    """One record for each replaced worker, or one for a fault that took none."""
    losses = run.fleet.take_replaced()
    if run.failure and not losses and not isinstance(run.failure[0], RewardRaised):
        error, noticed = run.failure
        losses = [Loss(getattr(error, "role", "store"), str(error), noticed)]
    for loss in losses:
        seconds = round(time.monotonic() - loss.noticed, 3)
        run.journal.recoveries.append(Recovery(step=run.step, role=loss.role, cause=loss.cause, seconds=seconds))
        if not loss.is_bystander:
            run.callbacks.warn(f"step {run.step}: recovered in {seconds:.1f} s after {loss.cause}.")
    run.failure = None
    write_roster(run.journal, run.fleet.workers)


def note_conditions(run: Run) -> None:
    """Compares what bit-exact results depend on with what it was before."""
    settings = flatten(run.recipe.model_dump()) | {"policy.train_mb_tokens": run.recipe.policy.micro_batch_tokens}
    facts = run.fleet.call("trainer", "describe") | {k: str(v) for k, v in settings.items() if k.startswith(ROUNDING)}
    facts |= {f"generator {name}": value for name, value in run.fleet.call("generator", "describe").items()}
    before = run.journal.conditions.last()
    known = before.facts if before else {}
    if facts == known:
        return
    changes = [f"{key} was {known[key]} and is {now}" for key, now in facts.items() if known.get(key, now) != now]
    if changes and run.journal.seals.last_number():
        declare_inexact(run, ", ".join(changes), facts)
    elif "False" in (facts["deterministic"], facts["generator deterministic"]):
        declare_inexact(run, "kernels are not deterministic (policy.deterministic)", facts)
    else:
        run.journal.conditions.append(Conditions(facts=facts))


def declare_inexact(run: Run, reason: str, facts: dict[str, str] | None = None) -> None:
    before = run.journal.conditions.last()
    run.journal.conditions.append(Conditions(facts=facts or (before.facts if before else {}), inexact=reason))
    run.callbacks.warn(f"{reason}, so the weights may differ from those of an unbroken run.")
