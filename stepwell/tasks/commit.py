"""Ends a step: commit, report, release. Bookkeeping, so plain calls and no task runs."""

import time
from contextlib import suppress
from typing import Literal

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.dataplane.stores.shard import SweepResult
from stepwell.errors import Recoverable
from stepwell.records.schema import Commit
from stepwell.tasks.run import Run
from stepwell.tasks.warnings import warn_if_unwell
from stepwell.workers.actors.messages import Receipt


def commit(run: Run, step: int, batch: KVBatchMeta, receipt: Receipt) -> None:
    seal = run.journal.seals[step]
    held = {}
    # The batch is on disk, so its keys can go first. A store lost just now is the next step's to replace.
    with suppress(Recoverable):
        held = release(run)
    now = time.monotonic()
    seconds = now - run.last_commit_time
    metrics = {
        **seal.metrics,
        **{f"train/{name}": value for name, value in receipt.metrics.items()},
        **{f"timing/train/{name}": value for name, value in run.timings.items()},
        "timing/train/total_step_time": seconds,
        "performance/tokens_per_sec": (sum(batch.prompt_lengths) + sum(batch.reply_lengths)) / seconds,
        **{f"data_plane/{name}": value for name, value in {**run.fleet.traffic, **held}.items()},
    }
    record = Commit(
        step=step,
        batch_digest=seal.digest,
        cursor=seal.cursor,
        fingerprint=receipt.version.fingerprint,
        settings=run.update_settings(step),
        metrics=metrics,
    )
    run.journal.commits.write(step, record)
    run.last_commit_time = now
    run.timings.clear()
    run.fleet.traffic.clear()
    run.update_last_step(step)
    run.callbacks.committed(record)
    warn_if_unwell(run, record)


def release(run: Run, only: Literal["", "weights"] = "") -> dict[str, float]:
    """Empties the store, of what failed attempts left there too, or drops only the published weights.

    Returns what the store held, over all nodes.
    """
    run.published, started = None, time.perf_counter()
    swept: list[SweepResult] = run.fleet.call_each("store", "sweep", [(only,)] * run.fleet.sizes["store"])
    run.fleet.traffic.update({"sweep/keys": sum(s.keys for s in swept), "sweep/seconds": time.perf_counter() - started})
    return {name: sum(getattr(each, name) for each in swept) for name in ("outstanding_bytes", "peak_bytes")}
