"""One atomic update of the policy."""

from dataclasses import replace

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.tasks.batches import collect_ahead, unsealed_steps
from stepwell.tasks.commit import clear_store
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.workers.actors.messages import Receipt


@phase("train")
def train(run: Run, step: int, batch: KVBatchMeta, version: Version, *, prefetch_to: int) -> Receipt:
    """While the trainer works, the batches up to step `prefetch_to` are collected. `version` is the newest."""
    if run.publisher.is_in_store and not unsealed_steps(run, step + 1, prefetch_to):
        clear_store(run, only="weights")  # now, so that their memory is free again when the next ones are published
    run.residency.enter("training")
    digest, settings = run.journal.seals[step].digest, run.plan.update_settings(step)
    update = run.fleet.trainers.submit(lambda trainer, _: trainer.update(step, batch, digest, settings))
    collect_ahead(run, step + 1, prefetch_to, version, until=update.is_done)
    receipts = update.results()
    usage = {name: max(each.usage[name] for each in receipts) for name in receipts[0].usage}
    return replace(receipts[0], usage=usage)
