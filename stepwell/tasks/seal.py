"""Writes a batch to the journal before it is trained on, and reads it back."""

from stepwell.algorithms.summaries import summarise_rollouts, summarise_signal
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.records.batches import Batches
from stepwell.records.schema import Seal, ShownSample
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


@phase("seal", workers=("scorer",))
def seal(run: Run, step: int, batch: KVBatchMeta, drawn: KVBatchMeta, sampled_from: Version) -> None:
    """`drawn` also has the groups that dynamic sampling dropped."""
    record = Seal(
        step=step,
        digest=run.fleet.call_one("scorer", "write_batch", step, batch),
        sampled_from=sampled_from.number,
        cursor=run.journal.cursor_after(step - 1) + len(set(drawn.tags["group"])),
        metrics=summarise_rollouts(drawn.tags, drawn.reply_lengths) | summarise_signal(batch.tags),
        shown=samples_to_show(run, batch),
    )
    run.journal.seals.write(step, record)
    Batches(run.journal.folder).remove_unsealed(record)


@phase("refill", workers=("scorer",))
def refill(run: Run, step: int) -> KVBatchMeta:
    batch: KVBatchMeta = run.fleet.call_one("scorer", "refill", run.journal.seals[step], run.fresh_name("refill"))
    return batch


def samples_to_show(run: Run, batch: KVBatchMeta) -> list[ShownSample]:
    """The first reply of each group, then the second of each, up to `logger.num_samples`."""
    by_row = batch.subset(sorted(range(len(batch)), key=lambda i: batch.keys[i].row))
    shown: list[ShownSample] = run.fleet.call_one("scorer", "show", by_row.slice(0, run.recipe.logger.num_samples))
    return shown
