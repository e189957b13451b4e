"""Adds the starting model's logprobs to a batch, as the column `reference_logprobs`."""

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


@phase("reference-logprobs", workers=("reference",))
def reference_logprobs(run: Run, batch: KVBatchMeta) -> KVBatchMeta:
    return add_reference_logprobs(run, batch)


def add_reference_logprobs(run: Run, batch: KVBatchMeta) -> KVBatchMeta:
    # With LoRA there is no reference worker: the trainer has the starting model under its adapters.
    has_own_worker = "reference" in run.fleet.sizes
    run.residency.enter("reference" if has_own_worker else "training")
    model = run.fleet.reference if has_own_worker else run.fleet.trainer
    return model.add_reference_logprobs(batch, run.attempts.key_prefix("reference"))
