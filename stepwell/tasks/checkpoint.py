"""Saves the trainer's state, and the final model."""

from stepwell.dataplane.weights import Version
from stepwell.records.checkpoints import prune
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.tasks.validate import validate, validation_is_due


def checkpoint_and_validate(run: Run, version: Version, *, is_last: bool = False) -> None:
    """Does each if it is due and not yet done.

    This opens the next step rather than closing its own, since work placed after a commit is lost if the driver
    dies there.
    """
    step = version.number
    if step and step not in run.journal.commits:  # a retry after the update: the next step saves this version
        return
    if is_last or step % run.recipe.checkpointing.save_period == 0:
        ensure_checkpoint(run, step)
    if validation_is_due(run, step):
        validate(run, version)
    if step in run.checkpoints.steps():
        prune(run.journal, run.recipe.checkpointing)  # after validation, whose result ranks the checkpoint
        run.callbacks.on_checkpoint(step)


def ensure_checkpoint(run: Run, step: int) -> None:
    if step > 0 and step not in run.checkpoints.steps():
        checkpoint(run, step)


@phase("checkpoint")
def checkpoint(run: Run, step: int) -> None:
    run.callbacks.stage(f"Saving the checkpoint of step {step}")
    run.fleet.trainer.save_checkpoint(step)


@phase("export")
def export(run: Run) -> None:
    run.callbacks.stage("Writing the model")
    if run.recipe.policy.lora.enabled:
        run.fleet.trainer.export(run.journal.adapter, adapter=True)
    run.fleet.trainer.export(run.journal.model, adapter=False)
