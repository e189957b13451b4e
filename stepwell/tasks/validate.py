"""Measures a policy version on the validation rows."""

from stepwell.algorithms.seeds import derive_seed
from stepwell.algorithms.summaries import summarise_validation
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.records.identity import validation_method
from stepwell.records.schema import Validation
from stepwell.tasks.phase import phase
from stepwell.tasks.rollout import generate
from stepwell.tasks.run import Run
from stepwell.tasks.score import add_rewards, join_scored
from stepwell.tasks.seal import samples_to_show
from stepwell.tasks.sync import hand_over
from stepwell.workers.actors.messages import GroupRequest

_ROWS_PER_CALL = 256


def validation_is_due(run: Run, step: int) -> bool:
    grpo = run.recipe.grpo
    is_periodic = grpo.val_period > 0 and step % grpo.val_period == 0
    is_time = grpo.val_at_start if step == 0 else is_periodic or (step == run.num_steps and grpo.val_at_end)
    return is_time and "validation" in run.inputs.data and step not in run.journal.validations


@phase("validate", workers=("generator", "scorer"))
def validate(run: Run, version: Version) -> None:
    run.callbacks.stage(f"Validating after step {version.number}" if version.number else "Validating before training")
    batch = answer_validation_rows(run, version)
    record = Validation(
        step=version.number,
        method=validation_method(run.recipe, run.inputs),
        metrics=summarise_validation(batch.tags, batch.reply_lengths),
        shown=samples_to_show(run, batch),
    )
    run.journal.validations.write(version.number, record)
    run.callbacks.validated(record)
    planned = run.num_steps
    run.update_last_step(version.number)
    if run.num_steps < planned:
        run.callbacks.note(f"Step {version.number} meets grpo.stop_at_validation_threshold, so the run ends here.")


def answer_validation_rows(run: Run, version: Version) -> KVBatchMeta:
    """Scored replies, with a group for each row."""
    hand_over(run, version)
    info, rows, first = run.inputs.data["validation"], list[int](), 0
    for count in [part.rows for part in info.parts] or [info.rows]:
        rows += range(first, first := first + count)[: run.recipe.grpo.max_val_samples]
    size = _ROWS_PER_CALL * run.fleet.sizes["generator"]
    parts = [_answer(run, version, rows[at : at + size]) for at in range(0, len(rows), size)]
    return join_scored(parts)


def _answer(run: Run, version: Version, rows: list[int]) -> KVBatchMeta:
    # Every version gets the same seeds, so that a difference between two is not the luck of the draw.
    grpo, count = run.recipe.grpo, run.recipe.grpo.val_num_generations_per_prompt
    draws = [
        GroupRequest(row, row, [derive_seed(grpo.seed, "validation", row, i) for i in range(count)]) for row in rows
    ]
    sampling = run.recipe.policy.generation.sampling if count > 1 else None
    return add_rewards(run, generate(run, version, "validation", draws, sampling), "validation")
