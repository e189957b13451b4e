"""One atomic update of the policy."""

from collections.abc import Callable

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.tasks.commit import release
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.workers.actors.messages import Receipt


@phase("train")
def train(run: Run, step: int, batch: KVBatchMeta, meanwhile: Callable[[], object] | None = None) -> Receipt:
    """The driver does `meanwhile` while the trainer works."""
    if not meanwhile:
        release(run, only="weights")  # now, so that their memory is free again when the next ones are published
    arguments = step, batch, run.journal.seals[step].digest, run.update_settings(step)
    update = run.fleet.submit("trainer", "update", [arguments] * run.fleet.sizes["trainer"])
    if meanwhile:
        meanwhile()
    receipt: Receipt = run.fleet.wait(update)[0]
    return receipt
