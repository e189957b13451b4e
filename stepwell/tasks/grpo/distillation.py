"""On-policy distillation, on the driver: the teacher's logprobs for a batch, and its KL on the validation rows."""

import math

from stepwell.algorithms.summaries import generated_lengths, summarise_validation
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.records.episode_traces import FAILURES
from stepwell.tasks.phase import phase
from stepwell.tasks.rollout import sample_validation_rows, score_validation_rows
from stepwell.tasks.run import Run
from stepwell.workers.rollout.groups import rows_to_train


@phase("teacher-logprobs", workers=("teacher",))
def teacher_logprobs(run: Run, batch: KVBatchMeta) -> KVBatchMeta:
    run.residency.enter("teacher")
    return run.fleet.teacher.add_teacher_logprobs(batch, run.attempts.key_prefix("teacher"))


def with_zero_advantages(run: Run, batch: KVBatchMeta) -> KVBatchMeta:
    """Without rewards the teacher is the only signal. None leaves a reply out of the loss, as it does with them."""
    filters, endings = run.recipe.grpo.overlong_filtering, batch.tags.get("ending", [None] * len(batch))
    pairs = zip(endings, batch.tags["finish_reason"], strict=True)
    is_left_out = (ending in FAILURES or (filters and reason == "length") for ending, reason in pairs)
    return batch.with_tags({"advantage": [None if each else 0.0 for each in is_left_out]})


def validate_with_teacher(run: Run, version: Version) -> tuple[KVBatchMeta, dict[str, float]]:
    """Only sampled replies estimate the KL. Where rewards judge a greedy reply, each row gets a sampled one too."""
    recipe = run.recipe
    sampled = shown = score_validation_rows(run, version) if recipe.has_rewards else None
    if sampled is None or recipe.grpo.val_num_generations_per_prompt == 1:
        first_group = 0 if shown is None else run.inputs.data["validation"].rows
        draws = sample_validation_rows(run, version, recipe.policy.generation.sampling, first_group)
        sampled = KVBatchMeta.concat(list(draws))
    shown = sampled if shown is None else shown
    return shown, summarise_validation(shown.tags, shown.reply_lengths) | _teacher_kl(run, sampled)


def _teacher_kl(run: Run, sampled: KVBatchMeta) -> dict[str, float]:
    rows = rows_to_train(sampled) if run.recipe.env.has_episodes else sampled
    run.residency.enter("teacher")
    ratios, tokens = run.fleet.teacher.log_ratios(rows), generated_lengths(rows.tags, rows.reply_lengths)
    places = {"": list(range(len(rows)))}
    for i, dataset in enumerate(rows.tags["dataset"]):
        if dataset:
            places.setdefault(f"datasets/{dataset}/", []).append(i)
    return {
        f"validation/{prefix}teacher_kl": math.fsum(ratios[i] for i in own) / sum(tokens[i] for i in own)
        for prefix, own in places.items()
    }
