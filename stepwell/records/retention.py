"""Which steps a run folder can rebuild, and what to tell the user about the others."""

from pathlib import Path

from stepwell.errors import RunFailed
from stepwell.records.batches import Batches
from stepwell.records.checkpoints import Checkpoints
from stepwell.records.journal import Journal


class BeyondRepair(RunFailed):
    """The run can't go on in its own folder."""


def retained_steps(journal: Journal) -> list[int]:
    """The steps that a checkpoint, or the starting model, and the sealed batches after it lead to."""
    checkpoints, batches = set(Checkpoints(journal.folder).steps()), Batches(journal.folder)
    retained = [0]
    for step in journal.commits.numbers():
        if (step in checkpoints or retained[-1] == step - 1) and journal.commits.intact(step):
            seal = journal.seals.intact(step)
            retained += [step] if seal and (step in checkpoints or batches.has(seal)) else []
    return retained


def check_resumable(journal: Journal, lag: int) -> None:
    """Refuses a run that has got further than its files can rebuild. Going on would overwrite what is left."""
    # Batch n + lag is on disk before commit n.
    batches, checkpoints = Batches(journal.folder), Checkpoints(journal.folder).steps()
    reached = max(journal.commits.last_number(), batches.last_step() - 1 - max(1, lag), *checkpoints)
    if (last := retained_steps(journal)[-1]) == reached:
        return
    first = max([last + 1, *checkpoints])  # the way to `reached` begins here
    for step in range(first, reached + 1):
        if not (seal := journal.seals.intact(step)):
            raise beyond_repair(journal, journal.seals.file(step), step)
        if not journal.commits.intact(step):
            raise beyond_repair(journal, journal.commits.file(step), step)
        if step not in checkpoints and not batches.has(seal):
            raise beyond_repair(journal, batches.file(step, seal.digest), step)


def beyond_repair(journal: Journal, file: Path, step: int) -> BeyondRepair:
    """The error for a `file` that `step` can't be rebuilt without."""
    saved = max(each for each in retained_steps(journal) if each < step)
    remedy = "To go on from there" if saved else "Restore the file from a backup, or train again"
    return BeyondRepair(
        f"{file} is missing or damaged, and step {step} can't be rebuilt without it. The last step that can be saved "
        f"is {saved}. {remedy} in a new folder:\n  stepwell fork {journal.quoted} --step {saved}"
    )
