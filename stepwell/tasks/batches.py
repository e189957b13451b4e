"""Gets a step's batch: the algorithm collects it once, it is sealed in the journal, and retries read it back."""

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.records.batches import Batches
from stepwell.records.schema import Seal, ShownSample
from stepwell.tasks.algorithm import Collected
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


def get_batch(run: Run, step: int, version: Version) -> KVBatchMeta:
    return refill(run, step) if step in run.journal.seals else collect(run, step, version)


def unsealed_steps(run: Run, first: int, last: int) -> list[int]:
    """The steps from `first` to `last` whose batches have yet to be collected."""
    return [step for step in range(first, min(last, run.plan.last_step) + 1) if step not in run.journal.seals]


def collect(run: Run, step: int, version: Version) -> KVBatchMeta:
    collected = run.algorithm.collect(run, step, version)
    seal(run, step, version, collected)
    return collected.batch


@phase("seal", workers=("scorer",))
def seal(run: Run, step: int, version: Version, collected: Collected) -> None:
    record = Seal(
        step=step,
        digest=run.fleet.scorer.write_batch(step, collected.batch),
        sampled_from=version.number,
        cursor=run.journal.cursor_after(step - 1) + collected.rows_used,
        metrics=collected.metrics,
        shown=samples_to_show(run, collected.batch),
    )
    run.journal.seals.write(step, record)
    Batches(run.journal.folder).remove_unsealed(record)


@phase("refill", workers=("scorer",))
def refill(run: Run, step: int) -> KVBatchMeta:
    """Puts a sealed batch back into the data plane."""
    return run.fleet.scorer.refill(run.journal.seals[step], run.attempts.key_prefix("refill"))


def samples_to_show(run: Run, batch: KVBatchMeta) -> list[ShownSample]:
    """The first sample of each group, then the second of each, up to `logger.num_samples`."""
    by_row = sorted(range(len(batch)), key=lambda i: batch.keys[i].row)
    return run.fleet.scorer.show(batch.subset(by_row[: run.recipe.logger.num_samples]))
