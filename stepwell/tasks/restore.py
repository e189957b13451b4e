"""Brings the workers to where the journal says the run is. Start, retry and resume all come through here."""

from stepwell.dataplane.weights import Version
from stepwell.records.batches import DamagedBatch
from stepwell.records.checkpoints import DamagedCheckpoint
from stepwell.records.retention import beyond_repair
from stepwell.records.views import write_roster
from stepwell.tasks.batches import collect, sampled_from, unsealed_steps
from stepwell.tasks.checkpoint import make_up_checkpoint
from stepwell.tasks.commit import clear_store
from stepwell.tasks.phase import phase
from stepwell.tasks.recoveries import declare_inexact, record_conditions, record_recoveries
from stepwell.tasks.run import Run


def restore(run: Run, committed: int, *, will_train: bool = True) -> Version:
    """Brings the trainer to version `committed`, and returns it.

    Batches ahead are sampled from older versions. After a fault, and in a fork or an extended run, the trainer passes
    through those on its way: single replies are collected there and then, and for episodes the generators keep each
    version. After a retry that has nothing left to sample, the trainer may already hold the next version: it stays
    there, and that version is returned.
    """
    unsealed = unsealed_steps(run, committed + 1, committed + 1 + run.lag) if will_train else []
    if not (unsealed and run.algorithm.is_on_policy):
        return _restore_trainer(run, committed, will_sample=False)
    if run.recipe.env.has_episodes:
        needed = {sampled_from(run, step) for step in unsealed} - {committed}
        held = run.publisher.held() if needed and run.fleet.all_answer("generator") else {}
        for older in sorted(needed - held.keys()):
            sync_weights(run, _restore_trainer(run, older, will_sample=True))
    else:
        while unsealed and (older := sampled_from(run, unsealed[0])) < committed:
            collect(run, unsealed.pop(0), _restore_trainer(run, older, will_sample=True))
    return _restore_trainer(run, committed, will_sample=bool(unsealed))


def sync_if_sampling(run: Run, step: int, version: Version) -> None:
    """Brings the generators to `version`, if `step` has a batch left to sample."""
    if run.algorithm.is_on_policy and unsealed_steps(run, step, step + run.lag):
        sync_weights(run, version)


@phase("sync-weights", workers=("generator",))
def sync_weights(run: Run, version: Version) -> None:
    run.publisher.sync(version)


def _restore_trainer(run: Run, number: int, *, will_sample: bool) -> Version:
    known = run.trainer_status.take_committed()
    is_healthy = not run.attempts.failure and run.fleet.all_answer()
    if is_healthy and (version := known or run.fleet.trainer.receipt().version).number == number:
        return version  # nothing to do, and so no task to show
    is_starting = not run.fleet.roster
    version = reconcile(run, number, will_sample)
    if is_starting:  # start-up is no part of a step's time
        run.timer.restart()
    return version


@phase("reconcile")
def reconcile(run: Run, number: int, will_sample: bool) -> Version:
    """Replaces lost workers, then loads the newest checkpoint and replays the steps after it, up to `number`."""
    run.fleet.revive()
    write_roster(run.journal, run.fleet.roster)
    clear_store(run)
    record_conditions(run)
    version = run.fleet.trainer.receipt().version
    if will_sample and version.number > number:  # the trainer is ahead of the version to sample from
        version = run.publisher.held().get(number) or _replace_trainer(run, number)
    if version.number < number:
        run.residency.enter("training")
        version = _load_newest_checkpoint(run, version, number)
    for step in range(version.number + 1, number + 1):
        make_up_checkpoint(run, step - 1, number)
        version = _replay(run, step, number)
    run.fleet.trainer.prepare_checkpoints()
    record_recoveries(run)
    return version


def _replace_trainer(run: Run, number: int) -> Version:
    run.fleet.discard("trainer", f"had to go back to version {number}, of which no copy was left")
    run.fleet.revive()
    return run.fleet.trainer.receipt().version


def _load_newest_checkpoint(run: Run, current: Version, committed: int) -> Version:
    for step in reversed([step for step in run.checkpoints.steps() if current.number < step <= committed]):
        run.callbacks.stage(f"Loading the checkpoint of step {step}")
        try:
            return run.fleet.trainer.load_checkpoint(step).version
        except DamagedCheckpoint as error:
            run.checkpoints.set_aside(step)
            run.callbacks.warn(f"the checkpoint of step {step} can't be used ({error}). Replaying from before it.")
    return current


def _replay(run: Run, step: int, committed: int) -> Version:
    """Reads only the journal: the sealed batch, and the settings that it was trained with."""
    run.callbacks.stage(f"Replaying step {step} of {committed} from the journal")
    seal, commit = run.journal.seals[step], run.journal.commits[step]
    try:
        batch = run.fleet.scorer.refill(seal, run.attempts.key_prefix("replay"))
    except DamagedBatch as error:
        raise beyond_repair(run.journal, error.file, step) from None
    receipt = run.fleet.trainer.update(step, batch, seal.digest, commit.settings)
    clear_store(run)
    if receipt.version.fingerprint != commit.fingerprint and not run.journal.inexact():
        declare_inexact(run, f"the replay of step {step} gave other weights than its commit")
    return receipt.version
