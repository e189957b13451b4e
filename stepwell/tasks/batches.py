"""Gets a step's batch: the algorithm collects it once, it is sealed in the journal, and retries read it back."""

from collections.abc import Callable

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.errors import VersionGone
from stepwell.records.batches import Batches
from stepwell.records.schema import Seal, ShownSample
from stepwell.tasks.algorithm import Collected
from stepwell.tasks.episodes import forget_episodes, start_draws, wait_for_draw
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.workers.rollout.groups import Draw


def get_batch(run: Run, step: int, version: Version) -> KVBatchMeta:
    """`version` is the newest. Episodes of the batches ahead start first, so that no slow one holds up the others."""
    if run.recipe.env.has_episodes and run.lag:
        draws = _start_episodes(run, step, step + run.lag)
        version = draws[0].version if draws else version
    return refill(run, step) if step in run.journal.seals else collect(run, step, version)


def collect_ahead(run: Run, first: int, last: int, version: Version, until: Callable[[], bool]) -> None:
    """Work for the driver while the trainer is busy. Episodes are not waited for past `until`."""
    if not run.recipe.env.has_episodes:
        for step in unsealed_steps(run, first, last):
            collect(run, step, version)
    elif (
        (draws := _start_episodes(run, first, last)) and draws[0].step == first and wait_for_draw(run, draws[0], until)
    ):
        collect(run, first, draws[0].version)


def sampled_from(run: Run, step: int) -> int:
    """The number of the version that a step's batch is sampled from. Fixed staleness keeps async runs reproducible."""
    return max(0, step - 1 - run.lag)


def _start_episodes(run: Run, first: int, last: int) -> list[Draw]:
    if not (steps := unsealed_steps(run, first, last)[: None if run.plan.rows_are_known_ahead else 1]):
        return []
    held = run.publisher.held()
    if missing := {sampled_from(run, step) for step in steps} - held.keys():
        raise VersionGone(f"no copy of version {min(missing)} is left for a generator that was replaced")
    draws = [run.algorithm.first_draw(run, step, held[sampled_from(run, step)]) for step in steps]
    start_draws(run, draws)
    return draws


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
    forget_episodes(run, "train", step)


@phase("refill", workers=("scorer",))
def refill(run: Run, step: int) -> KVBatchMeta:
    """Puts a sealed batch back into the data plane."""
    return run.fleet.scorer.refill(run.journal.seals[step], run.attempts.key_prefix("refill"))


def samples_to_show(run: Run, batch: KVBatchMeta) -> list[ShownSample]:
    """The first sample of each group, then the second of each, up to `logger.num_samples`. Pairs stay together."""
    if "chosen" in batch.columns:
        return _pairs_to_show(run, batch.subset(range(len(batch))[: run.recipe.logger.num_samples]))
    episodes = batch.tags.get("episode", range(len(batch)))
    last_rows = {episode: i for i, episode in enumerate(episodes)}  # an episode is shown once, however many it has
    by_row = sorted(last_rows.values(), key=lambda i: batch.keys[i].row)
    return run.fleet.scorer.show(batch.subset(by_row[: run.recipe.logger.num_samples]))


def _pairs_to_show(run: Run, batch: KVBatchMeta) -> list[ShownSample]:
    """Each reply's text is labelled, as a transcript's turns are. A pair's first row is its chosen reply."""
    return [
        sample.model_copy(update={"completion": f"[{'rejected' if key.row else 'chosen'}] {sample.completion}"})
        for key, sample in zip(batch.keys, run.fleet.scorer.show(batch), strict=True)
    ]
