"""Saves the trainer's state, and the final model."""

from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


def checkpoint_is_due(run: Run, step: int, *, leaving: bool = False) -> bool:
    is_time = leaving or step % run.recipe.checkpointing.save_period == 0
    return step > 0 and is_time and step not in run.checkpoints.steps()


@phase("checkpoint")
def checkpoint(run: Run, step: int) -> None:
    run.callbacks.stage(f"Saving the checkpoint of step {step}")
    run.fleet.call("trainer", "save_checkpoint", step)


@phase("export")
def export(run: Run) -> None:
    run.callbacks.stage("Writing the model")
    if run.recipe.policy.lora.enabled:
        run.fleet.call("trainer", "export", run.journal.adapter, True)
    run.fleet.call("trainer", "export", run.journal.model, False)
