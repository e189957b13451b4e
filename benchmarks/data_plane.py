"""A large batch and a model's weights through both stores, beside TransferQueue and raw Mooncake.

uv run --extra mooncake --group bench python benchmarks/data_plane.py
"""

import os
import pickle
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
from harness import machine

from stepwell.configs.loader import load_recipe
from stepwell.dataplane.client import DataPlaneClient
from stepwell.dataplane.meta import KVBatchMeta, SampleKey
from stepwell.dataplane.weights import RawTensor, Version, publish_weights, pull_weights
from stepwell.startup import collect_garbage_less_often
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.cluster.fleet import Fleet
from stepwell.workers.cluster.ray_cluster import RayCluster

SAMPLES, TOKENS, GROUP, REPEATS = 4096, 2048, 8, 9
COLUMNS = {"ids": "i4", "mask": "i4", "logprobs": "f4", "reference": "f4", "advantages": "f4"}
BATCH_MB, WEIGHTS_MB, VALUE = SAMPLES * TOKENS * 20 / 1e6, 540, 4_000_000
RAW_WAYS = [(calls, values_of) for calls in ("whole", "ranged") for values_of in (4, 16)]
"""Mooncake's two sets of zero-copy calls, each with values of two sizes in MB."""


def make_batch(samples):
    return {name: np.ones((samples, TOKENS), dtype) for name, dtype in COLUMNS.items()}


def make_weights():
    return [np.ones(VALUE, np.uint8) for _ in range(WEIGHTS_MB * 10**6 // VALUE)]


def timed(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def medians_of(clear, *round_trips):
    """They take turns, so that a change in the machine's speed meets them all. The first round is to warm up."""
    rounds = [[(round_trip(), clear())[0] for round_trip in round_trips] for _ in range(REPEATS + 1)]
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


class Mover:
    """Writes and reads in an actor, as workers do. Every byte that is read is checksummed."""

    def __init__(self, store):
        collect_garbage_less_often()
        self.store = store.open("127.0.0.1", None)
        self.client = DataPlaneClient(self.store)

    def batch(self, samples):
        data, keys = make_batch(samples), [SampleKey(f"g{i // GROUP}", i % GROUP) for i in range(samples)]
        meta = KVBatchMeta(keys, {name: name for name in COLUMNS}, [0] * samples, [TOKENS] * samples, {})
        groups = {f"g{i // GROUP}": {n: list(data[n][i : i + GROUP]) for n in data} for i in range(0, samples, GROUP)}

        def move():
            self.client.write_groups(groups)
            assert len(self.client.read(meta, list(COLUMNS))) == samples

        return timed(move)[0], meta

    def weights(self):
        tensors = [RawTensor(str(i), "uint8", (VALUE,), data) for i, data in enumerate(make_weights())]

        def move():
            publish_weights(self.client, "w", Version(1, ""), tensors)
            assert sum(1 for _ in pull_weights(self.client, "w", Version(1, ""))) == len(tensors)

        return timed(move)[0]

    @cached_property
    def registered(self):
        buffers = [np.ones(WEIGHTS_MB * 10**6, np.uint8) for _ in range(2)]
        assert [self.store._client.register_buffer(each.ctypes.data, len(each)) for each in buffers] == [0, 0]
        return buffers

    def raw(self, megabytes, calls, values_of):
        """Mooncake alone, over the same connection: one zero-copy call each way, with no checksum."""
        client, (source, target) = self.store._client, (each.ctypes.data for each in self.registered)
        count = round(megabytes / values_of)
        keys, sizes = [f"raw{i}" for i in range(count)], [int(megabytes * 1e6 / count)] * count
        places = [i * sizes[0] for i in range(count)]

        def whole():
            assert not any(client.batch_put_from(keys, [source + at for at in places], sizes))
            assert client.batch_get_into(keys, [target + at for at in places], sizes) == sizes

        def ranged():
            ranges, starts = [[size] for size in sizes], [[0]] * count
            assert not any(client.batch_put_session_start(keys, sizes))
            pointers = [[source + at] for at in places]
            assert client.batch_put_from_multi_buffer_ranges(keys, pointers, ranges, starts) == sizes
            assert not any(client.batch_put_session_end(keys))
            assert client.get_into_ranges([target], [keys], [[[at] for at in places]], [starts], [ranges]) == [ranges]

        seconds = timed({"whole": whole, "ranged": ranged}[calls])[0]
        assert not any(client.batch_remove(keys, True))
        return seconds


@contextmanager
def store_of(backend):
    from stepwell.workers.cluster.ray_runtime import RayRuntime

    recipe = load_recipe("quickstart", [f"data_plane.backend={backend}"])
    with tempfile.TemporaryDirectory() as folder:
        (logs := Path(folder, "logs")).mkdir()
        setup = replace(WorkerSetup(recipe, None, Path(folder), 1), store_capacity=2 * 2**30)
        with closing(Fleet(RayRuntime(logs, recipe, {"trainer": 1}, is_private=True), {"store": 1}, setup)) as fleet:
            fleet.revive()
            yield fleet


def ours(backend, fleet):
    import ray

    mover = ray.remote(Mover).options(num_cpus=0).remote(fleet._store)

    def clear():
        fleet.stores.as_one.sweep("")

    def beside_raw(round_trip, megabytes):
        ways = RAW_WAYS if backend == "mooncake" else []
        raw = (lambda way=way: ray.get(mover.raw.remote(megabytes, *way)) for way in ways)
        return medians_of(clear, round_trip, *raw)

    batch, *raw_batch = beside_raw(lambda: ray.get(mover.batch.remote(SAMPLES))[0], BATCH_MB)
    weights, *raw_weights = beside_raw(lambda: ray.get(mover.weights.remote()), WEIGHTS_MB)
    report(f"stepwell, {backend}", batch, weights)
    if raw_batch:
        for (calls, values_of), *seconds in zip(RAW_WAYS, raw_batch, raw_weights, strict=True):
            report(f"  raw, {calls}, {values_of} MB values", *seconds)
        print(f"  of the best raw rate: batch {min(raw_batch) / batch:.0%}, weights {min(raw_weights) / weights:.0%}")
    before = psutil.Process().memory_info().rss
    (seconds,) = medians_of(clear, lambda: ray.get(mover.batch.remote(10 * SAMPLES))[0])
    meta, grown = ray.get(mover.batch.remote(10 * SAMPLES))[1], psutil.Process().memory_info().rss - before
    print(
        f"  ten times the samples: {seconds / batch:.1f} times as long; the driver grew by {grown / 1e6:.0f} MB", end=""
    )
    print(f", for {len(pickle.dumps(meta)) / 1e6:.1f} MB of pickled metadata")
    clear()
    ray.kill(mover)


def transfer_queue():
    import torch
    import transfer_queue as tq
    from tensordict import TensorDict

    def measure(columns, rows):
        keys, fields = [str(i) for i in range(rows)], TensorDict(columns, batch_size=[rows])

        def move():
            tq.kv_batch_put(keys, "bench", fields)
            assert len(tq.kv_batch_get(keys, "bench", list(columns))) == rows

        return medians_of(lambda: tq.kv_clear(keys, "bench"), lambda: timed(move)[0])[0]

    tq.init()  # with its default backend, SimpleStorage
    batch = {name: torch.from_numpy(data) for name, data in make_batch(SAMPLES).items()}
    weights = torch.from_numpy(np.stack(make_weights()))
    report("TransferQueue, simple", measure(batch, SAMPLES), measure({"w": weights}, len(weights)))
    tq.close()


def report(name, batch_s, weights_s):
    print(f"{name:<28}batch {BATCH_MB / batch_s:5.0f} MB/s   weights {WEIGHTS_MB / weights_s:5.0f} MB/s", flush=True)


if __name__ == "__main__":
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 4}'  # TransferQueue's actors reserve CPUs
    print(f"{machine()}; size over the time to put and then get, median of {REPEATS}")
    with RayCluster(load_recipe("quickstart").cluster) as cluster:
        cluster.connect()
        with store_of("simple") as fleet:
            ours("simple", fleet)
        with store_of("mooncake") as fleet:
            ours("mooncake", fleet)
        transfer_queue()
