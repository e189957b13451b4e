"""SFT and DPO: a batch is the next rows of the data. They differ only in their rows and their objectives."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from stepwell.algorithms.sharding import even_ranges
from stepwell.algorithms.summaries import summarise_validation
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.weights import Version
from stepwell.environments.sources import Split
from stepwell.tasks.algorithm import Algorithm, Collected
from stepwell.tasks.phase import phase
from stepwell.tasks.reference import add_reference_logprobs, reference_logprobs
from stepwell.tasks.rollout import score_validation_rows
from stepwell.tasks.run import Run

_VALIDATION_ROWS_PER_CALL = 256
_VALIDATION_METRICS = {"loss": "loss", "accuracy": "preference_accuracy", "margin": "margin"}
"""The objective's metrics that validation reports. `validation/accuracy` is that of sampled replies."""


class Offline(Algorithm):
    is_on_policy = False

    def collect(self, run: Run, step: int, version: Version) -> Collected:
        batch, drawn = tokenize(run, step)
        if run.recipe.needs_reference:
            batch = reference_logprobs(run, batch)
        metrics = {
            "train/too_long_rows": drawn - run.recipe.algorithm.rows_per_step,
            "train/trained_tokens": sum(batch.tags["generated"]),
        }
        return Collected(batch, metrics, drawn)

    def validate(self, run: Run, version: Version) -> tuple[KVBatchMeta, dict[str, float]]:
        batch, metrics = _measure_loss(run)
        if run.recipe.has_rewards:
            batch = score_validation_rows(run, version)
            metrics |= summarise_validation(batch.tags, batch.reply_lengths)
        return batch, metrics


@phase("tokenize", workers=("scorer",))
def tokenize(run: Run, step: int) -> tuple[KVBatchMeta, int]:
    """A full batch, and the number of rows that were drawn for it. Further ones replace those that are too long."""
    parts: list[KVBatchMeta] = []
    drawn, missing = 0, run.recipe.algorithm.rows_per_step
    while missing:
        parts.append(_put_rows(run, "train", run.plan.train_rows(step, range(drawn, drawn + missing))))
        drawn, missing = drawn + missing, missing - len(set(parts[-1].tags["example"]))
    return _join(parts), drawn


def _measure_loss(run: Run) -> tuple[KVBatchMeta, dict[str, float]]:
    """The first samples, and the metrics as if all validation rows were one batch."""
    rows, settings = run.plan.validation_rows(), run.recipe.update_settings()
    parts = [
        _put_rows(run, "validation", rows[start : start + _VALIDATION_ROWS_PER_CALL])
        for start in range(0, len(rows), _VALIDATION_ROWS_PER_CALL)
    ]
    batches = [add_reference_logprobs(run, each) if run.recipe.needs_reference else each for each in parts if each]
    run.residency.enter("training")
    sums, counts = defaultdict[str, float](float), Counter[str]()
    for batch in batches:
        for dataset in dict.fromkeys(batch.tags["dataset"]):
            own = batch.subset(i for i, each in enumerate(batch.tags["dataset"]) if each == dataset)
            found = run.fleet.trainer.validation_loss(own, settings)
            count = len(own) if run.recipe.dpo else sum(own.tags["generated"])
            for prefix in {"validation/", f"validation/datasets/{dataset}/" if dataset else "validation/"}:
                for name in found.keys() & _VALIDATION_METRICS.keys():
                    sums[key := prefix + _VALIDATION_METRICS[name]] += count * found[name]
                    counts[key] += count
    return (batches or parts)[0], {name: sums[name] / counts[name] for name in sorted(sums)}


def _put_rows(run: Run, split: Split, rows: Sequence[int]) -> KVBatchMeta:
    scorers, prefix = run.fleet.scorers, run.attempts.key_prefix(split)
    shards = [{place: rows[place] for place in part} for part in even_ranges(len(rows), scorers.size)]
    return _join(scorers.map(lambda scorer, shard: scorer.put_examples(split, shard, prefix), shards))


def _join(parts: Sequence[KVBatchMeta]) -> KVBatchMeta:
    """With the groups and the examples numbered from 0."""
    tags = {}
    for name in ("group", "example"):
        numbers: dict[tuple[int, int], int] = {}
        tags[name] = [numbers.setdefault((i, each), len(numbers)) for i, p in enumerate(parts) for each in p.tags[name]]
    return KVBatchMeta.concat(parts).with_tags(tags)
