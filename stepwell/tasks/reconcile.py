"""Brings the workers to where the journal says the run is. Start, retry and resume all come through here."""

import time

from stepwell.dataplane.weights import Version
from stepwell.records.batches import DamagedBatch
from stepwell.records.checkpoints import DamagedCheckpoint
from stepwell.records.retention import beyond_repair
from stepwell.records.views import write_roster
from stepwell.tasks.commit import release
from stepwell.tasks.phase import phase
from stepwell.tasks.repair import declare_inexact, note_conditions, note_recoveries
from stepwell.tasks.run import Run
from stepwell.workers.actors.messages import Receipt


def reconcile(run: Run, committed: int, *, to_sample: bool = False) -> Version:
    """Brings the trainer to version `committed`, and returns that.

    A trainer that is already at the next version stays there, and that is returned. But if there is still
    something `to_sample`, it stays only if the generators have the version that is needed, which is then returned.
    """
    if not run.failure and run.fleet.all_answer():  # nothing to do, and so nothing to show
        receipt: Receipt = run.fleet.call("trainer", "receipt")
        if receipt.version.number == committed:
            return receipt.version
    is_first = not run.fleet.workers
    version = _rebuild(run, committed, to_sample)
    if is_first:  # start-up is no part of a step's time
        run.last_commit_time = time.monotonic()
        run.timings.clear()
    return version


@phase("reconcile")
def _rebuild(run: Run, committed: int, to_sample: bool) -> Version:
    run.fleet.revive()
    write_roster(run.journal, run.fleet.workers)
    release(run)
    note_conditions(run)
    version: Version = run.fleet.call("trainer", "receipt").version
    if to_sample and version.number > committed:
        version = _held_by_generators(run, committed) or _start_over(run, committed)
    if version.number < committed:
        version = _load_newest_checkpoint(run, version, committed)
    for step in range(version.number + 1, committed + 1):
        version = _replay(run, step, committed)
    note_recoveries(run)
    return version


def _held_by_generators(run: Run, number: int) -> Version | None:
    held, *others = set(run.fleet.call_each("generator", "version", [()] * run.fleet.sizes["generator"]))
    return held if held and held.number == number and not others else None


def _start_over(run: Run, number: int) -> Version:
    run.fleet.discard("trainer", f"had to go back to version {number}, of which no copy was left")
    run.fleet.revive()
    version: Version = run.fleet.call("trainer", "receipt").version
    return version


def _load_newest_checkpoint(run: Run, current: Version, committed: int) -> Version:
    for step in reversed([step for step in run.checkpoints.steps() if current.number < step <= committed]):
        run.callbacks.stage(f"Loading the checkpoint of step {step}")
        try:
            receipt: Receipt = run.fleet.call("trainer", "load_checkpoint", step)
            return receipt.version
        except DamagedCheckpoint as error:
            run.checkpoints.set_aside(step)
            run.callbacks.warn(f"the checkpoint of step {step} can't be used ({error}). Replaying from before it.")
    return current


def _replay(run: Run, step: int, committed: int) -> Version:
    """Reads only the journal: the sealed batch, and the settings that it was trained with."""
    run.callbacks.stage(f"Replaying step {step} of {committed} from the journal")
    seal, commit = run.journal.seals[step], run.journal.commits[step]
    try:
        batch = run.fleet.call_one("scorer", "refill", seal, run.fresh_name("replay"))
    except DamagedBatch as error:
        raise beyond_repair(run.journal, error.file, step) from None
    receipt: Receipt = run.fleet.call("trainer", "update", step, batch, seal.digest, commit.settings)
    release(run)
    if receipt.version.fingerprint != commit.fingerprint and not run.journal.inexact():
        declare_inexact(run, f"the replay of step {step} gave other weights than its commit")
    return receipt.version
