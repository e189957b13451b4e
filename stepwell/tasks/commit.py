"""Ends a step: empties the store, writes the commit and reports it. Bookkeeping, so plain calls and no task runs."""

import time
from contextlib import suppress
from typing import Literal

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.errors import Recoverable
from stepwell.records.schema import Commit
from stepwell.tasks.run import Run
from stepwell.workers.actors.messages import Receipt


def commit(run: Run, step: int, batch: KVBatchMeta, receipt: Receipt) -> None:
    seal = run.journal.seals[step]
    held = {}
    # The batch is on disk, so its keys can go first. A store lost just now is the next step's to replace.
    with suppress(Recoverable):
        held = clear_store(run)
    seconds, tokens = run.timer.lap(), sum(batch.prompt_lengths) + sum(batch.reply_lengths)
    speed, gpus = tokens / seconds["total_step_time"], sum(run.fleet.request.per_node) * run.fleet.request.gpus
    metrics = {
        **seal.metrics,
        **{f"train/{name}": value for name, value in receipt.metrics.items()},
        **{f"timing/train/{name}": value for name, value in seconds.items()},
        "performance/tokens_per_sec": speed,
        **({"performance/tokens_per_sec_per_gpu": speed / gpus} if gpus else {}),
        **receipt.usage,
        **{f"data_plane/{name}": value for name, value in {**run.fleet.traffic, **held}.items()},
    }
    record = Commit(
        step=step,
        batch_digest=seal.digest,
        cursor=seal.cursor,
        fingerprint=receipt.version.fingerprint,
        fingerprint_kind=receipt.fingerprint_kind,
        fast_paths=run.fleet.setup.fast_paths,
        settings=run.plan.update_settings(step),
        metrics=metrics,
    )
    run.journal.commits.write(step, record)
    run.trainer_status.committed = receipt.version
    run.fleet.traffic.clear()
    run.plan.update_last_step(step)
    run.callbacks.on_commit(record)
    run.algorithm.check_step(run, record)


def clear_store(run: Run, only: Literal["", "weights"] = "") -> dict[str, float]:
    """Empties the store, of what failed attempts left there too, or drops only the published weights.

    Returns what the store held, over all nodes.
    """
    run.publisher.forget()
    started = time.perf_counter()
    swept = run.fleet.stores.each(lambda store: store.sweep(only))
    run.fleet.traffic.update({"sweep/keys": sum(s.keys for s in swept), "sweep/seconds": time.perf_counter() - started})
    return {name: sum(getattr(each, name) for each in swept) for name in ("outstanding_bytes", "peak_bytes")}
