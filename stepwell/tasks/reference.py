"""Adds the starting model's logprobs, for the KL term."""

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


@phase("reference-logprobs", workers=("reference",))
def reference_logprobs(run: Run, batch: KVBatchMeta) -> KVBatchMeta:
    role = "reference" if "reference" in run.fleet.sizes else "trainer"  # which has that model under its adapters
    extended: KVBatchMeta = run.fleet.call(role, "add_logprobs", batch, run.fresh_name("reference"))
    return extended
