"""A step, which takes the policy from version n-1 to n, and the end of a run."""

from functools import partial

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.records.checkpoints import prune
from stepwell.tasks.advantages import advantages, is_short_of_groups
from stepwell.tasks.checkpoint import checkpoint, checkpoint_is_due, export
from stepwell.tasks.commit import commit, release
from stepwell.tasks.phase import parent_task
from stepwell.tasks.reconcile import reconcile
from stepwell.tasks.reference import reference_logprobs
from stepwell.tasks.rollout import rollout
from stepwell.tasks.run import Run
from stepwell.tasks.score import join_scored, score
from stepwell.tasks.seal import refill, seal
from stepwell.tasks.sync import sync_weights
from stepwell.tasks.train import train
from stepwell.tasks.validate import validate, validation_is_due


@parent_task("step", "step-{n}")
def step(run: Run, n: int) -> None:
    """Safe to start again at any point: it does only what the journal lacks."""
    seals, is_async = run.journal.seals, run.recipe.grpo.async_grpo.enabled
    if is_async and n > 1 and n not in seals:  # an extended run or a fork: the step before did not look ahead
        _collect(run, n, reconcile(run, n - 2, to_sample=True))
    looks_ahead = is_async and n < run.num_steps and n + 1 not in seals
    version = reconcile(run, n - 1, to_sample=looks_ahead)
    if looks_ahead or n not in seals:
        sync_weights(run, version)
    if version.number < n:
        _take_stock(run, version)  # first, since work placed after a commit is lost if the driver dies there
    if n > run.num_steps:  # that validation was good enough
        return
    batch = refill(run, n) if n in seals else _collect(run, n, version)
    receipt = train(run, n, batch, meanwhile=partial(_collect, run, n + 1, version) if looks_ahead else None)
    commit(run, n, batch, receipt)


def _collect(run: Run, n: int, version: Version) -> KVBatchMeta:
    drawn = score(run, rollout(run, n, version, first_group=0))
    for _ in range(1, run.recipe.grpo.dynamic_sampling_max_gen_batches):
        if is_short_of_groups(run, drawn):
            more = score(run, rollout(run, n, version, first_group=len(set(drawn.tags["group"]))))
            drawn = join_scored([drawn, more])
    batch = advantages(run, drawn)
    if run.recipe.loss_fn.reference_policy_kl_penalty:
        batch = reference_logprobs(run, batch)
    seal(run, n, batch, drawn, version)
    return batch


@parent_task("finish", "finish")
def finish(run: Run, committed: int) -> None:
    """After the last step, or at the time limit."""
    version = reconcile(run, committed)
    if committed == run.num_steps:
        _take_stock(run, version, leaving=True)
        export(run)
    elif checkpoint_is_due(run, committed, leaving=True):
        checkpoint(run, committed)
    release(run)


def _take_stock(run: Run, version: Version, *, leaving: bool = False) -> None:
    if checkpoint_is_due(run, version.number, leaving=leaving):
        checkpoint(run, version.number)
    if validation_is_due(run, version.number):
        validate(run, version)
    if version.number in run.checkpoints.steps():
        prune(run.journal, run.recipe.checkpointing)  # after validation, whose result ranks the checkpoint
        run.callbacks.checkpointed(version.number)
