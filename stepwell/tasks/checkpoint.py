"""Saves the trainer's state, and the final model.

A checkpoint opens the next step rather than closing its own, since work placed after a commit is lost if the driver
dies there. The trainer writes it in the background, and the driver learns that it is durable by finding its folder.
"""

from stepwell.dataplane.weights import Version
from stepwell.records.checkpoints import prune
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.tasks.validate import validate, validation_is_due


def checkpoint_if_due(run: Run, version: Version, *, is_last: bool = False) -> None:
    """Returns once the trainer has copied its state to the host. Raises if an earlier checkpoint's write failed."""
    step, being_written = version.number, _poll(run, wait=False)
    # A retry after the update finds a version that is not committed. The next step saves it.
    is_due = step in run.journal.commits and (is_last or step % run.recipe.checkpointing.save_period == 0)
    if is_due and step != being_written and step not in run.checkpoints.steps():
        checkpoint(run, step)


def validate_if_due(run: Run, version: Version) -> None:
    step = version.number
    if (not step or step in run.journal.commits) and validation_is_due(run, step):
        validate(run, version)
    _prune_and_report(run)  # after validation, whose result ranks the checkpoint


def make_up_checkpoint(run: Run, step: int, replaying_to: int) -> None:
    """For a replay that has reached `step`: saves the last checkpoint on its way, if that was lost or damaged.

    It waits for the write, so that one that keeps failing uses up a step's attempts.
    """
    period, saved = run.recipe.checkpointing.save_period, run.checkpoints.steps()
    was_pruned = len(saved) >= 2 and step < saved[-2]  # with a lag, a replay may end before the newest ones
    if step and step % period == 0 and step + period >= replaying_to and step not in saved and not was_pruned:
        checkpoint(run, step)
        wait_for_checkpoint(run)


def wait_for_checkpoint(run: Run) -> None:
    with run.timer.phase("checkpoint"):
        _poll(run, wait=True)
    _prune_and_report(run)


def _poll(run: Run, *, wait: bool) -> int | None:
    """The step whose checkpoint is still being written, if any."""
    step = run.fleet.trainer.poll_checkpoint(wait=wait) if run.trainer_status.may_be_saving else None
    run.trainer_status.may_be_saving = step is not None
    return step


@phase("checkpoint")
def checkpoint(run: Run, step: int) -> None:
    run.callbacks.stage(f"Saving the checkpoint of step {step}")
    wait_for_checkpoint(run)
    run.checkpoints.remove_partials()  # of a trainer that was lost while it wrote
    run.residency.enter("training")
    run.trainer_status.may_be_saving = True  # even if the reply is lost
    run.fleet.trainer.save_checkpoint(step)


def _prune_and_report(run: Run) -> None:
    """For the checkpoints that are new to this driver: the one before it may have died as they became durable."""
    if new := run.checkpoints.take_new():
        prune(run.journal, run.recipe.checkpointing, run.lag)
        run.callbacks.on_checkpoint(new[-1])


@phase("export")
def export(run: Run) -> None:
    run.callbacks.stage("Writing the model")
    run.journal.remove_partials_of_workers()  # an earlier attempt's is as large as the model
    run.residency.enter("training")
    if run.recipe.policy.lora.enabled:
        run.fleet.trainer.export(run.journal.adapter, adapter=True)
    run.fleet.trainer.export(run.journal.model, adapter=False)
