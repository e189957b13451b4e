"""One contract for both stores, on real Ray and real Mooncake, with two shards."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from stepwell.configs.loader import load_recipe
from stepwell.dataplane.client import DataPlaneClient
from stepwell.dataplane.codec import Encoded
from stepwell.dataplane.meta import KVBatchMeta, SampleKey
from stepwell.dataplane.stores.shard import AlreadyWritten, StoreFull
from stepwell.dataplane.weights import RawTensor, Version, publish_weights, pull_weights
from stepwell.errors import DataLost
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.cluster.fleet import Fleet
from stepwell.workers.cluster.ray_cluster import RayCluster
from tests.optional import require
from tests.project import wait_until

pytestmark = pytest.mark.slow

MIB = 2**20
CAPACITY = 96 * MIB
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64"]


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(load_recipe("quickstart").cluster) as cluster:
        cluster.connect()
        yield cluster


class Deployed:
    def __init__(self, backend, folder):
        from stepwell.workers.cluster.ray_runtime import RayRuntime

        (folder / "logs").mkdir()
        recipe = load_recipe("quickstart", [f"data_plane.backend={backend}"])
        self.runtime = RayRuntime(folder / "logs", recipe, {"trainer": 1}, is_private=True)
        setup = replace(WorkerSetup(recipe, None, folder, 1), store_capacity=CAPACITY)
        self.fleet, self.backend, self.opened = Fleet(self.runtime, {"store": 2}, setup), backend, []
        self.fleet.revive()

    def open(self, previous=None):
        self.opened.append(pickle.loads(pickle.dumps(self.fleet._store)).open("127.0.0.1", previous))
        return self.opened[-1]

    def sweep(self, prefix=""):
        return self.fleet.stores.each(lambda store: store.sweep(prefix))

    def close(self):
        for store in self.opened:
            getattr(store, "close", lambda: None)()
        self.fleet.close()


@pytest.fixture(scope="module", params=["simple", "mooncake"])
def deployed(request, cluster, tmp_path_factory):
    if request.param == "mooncake":
        require("mooncake.store")
    with closing(Deployed(request.param, tmp_path_factory.mktemp(request.param))) as deployed:
        deployed.store = deployed.open()
        yield deployed


@pytest.fixture
def client(deployed):
    deployed.sweep()
    return DataPlaneClient(deployed.store)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def test_jagged_rows_of_every_kind_come_back_as_they_went_in(client):
    shapes = [(3,), (0,), (2, 3, 4), (), (0, 5)]
    arrays = {dtype: [noise(shape).astype(dtype) for shape in shapes] for dtype in DTYPES}
    tensors = {f"torch.{t}": [torch.randn(s).to(getattr(torch, t)) for s in shapes] for t in [*DTYPES, "bfloat16"]}
    plain = {"text": ["", "naïve 😀"], "json": [{"a": [1, None]}, 2.5], "none": []}
    client.put(arrays | tensors | plain)
    for ours, theirs in zip(client.get(list(arrays)), arrays.values(), strict=True):
        assert [(a.dtype, a.shape, a.tobytes()) for a in ours] == [(a.dtype, a.shape, a.tobytes()) for a in theirs]
    torch.testing.assert_close(client.get(list(tensors)), list(tensors.values()), rtol=0, atol=0)
    assert client.get(list(plain)) == list(plain.values())


def test_4096_samples_are_spread_over_the_shards_and_read_selectively(client, deployed):
    groups = {
        f"g{i}": {"ids": [np.full(i % 7, i)], "logprobs": [noise(20_000 * (i % 100 == 0), i)], "text": [str(i)]}
        for i in range(4096)
    }
    client.write_groups(groups)
    meta = KVBatchMeta([SampleKey(at, 0) for at in groups], {c: c for c in groups["g0"]}, [1] * 4096, [1] * 4096, {})
    assert [sample["ids"].tolist() for sample in client.read(meta, ["ids"])] == [[i] * (i % 7) for i in range(4096)]
    client.take_traffic()
    some = client.read(meta.subset([4000, 5, 100]), ["logprobs", "text"])
    assert [(len(each["logprobs"]), each["text"]) for each in some] == [(20_000, "4000"), (0, "5"), (20_000, "100")]
    assert some[2]["logprobs"].tobytes() == noise(20_000, 100).tobytes()
    traffic = client.take_traffic()
    assert traffic["get/keys"] == 6 and 40_000 < traffic["get/bytes"] < 41_000 and "put/keys" not in traffic
    assert all(5000 < shard.keys < 7000 for shard in deployed.sweep())


def test_weights_of_more_blocks_than_travel_at_once_arrive_whole_and_in_order(client):
    data = noise(100 * MIB)
    tensors = [RawTensor(str(at), "uint8", (5 * MIB,), data[at : at + 5 * MIB]) for at in range(0, len(data), 5 * MIB)]
    publish_weights(client, "w", Version(1, "a"), tensors, bucket_bytes=10 * MIB)
    for pulled, sent in zip(pull_weights(client, "w", Version(1, "a")), tensors, strict=True):
        assert pulled.name == sent.name and np.array_equal(pulled.data, sent.data)
    traffic = client.take_traffic()
    assert (traffic["get/keys"], traffic["get/bytes"]) == (11, traffic["put/bytes"])


@pytest.mark.parametrize("deployed", ["mooncake"], indirect=True)
def test_transfers_that_fail_in_the_background_are_raised_and_take_no_room(client, deployed, monkeypatch):
    values, real = {f"k{i}": [noise(9 * MIB, i)] for i in range(5)}, deployed.store._client
    broken = mock.Mock(wraps=real)
    broken.batch_put_from_multi_buffer_ranges.return_value = [-800]
    broken.get_into_ranges.return_value = [[[-800]]]
    client.put(values)
    monkeypatch.setattr(deployed.store, "_client", broken)
    with pytest.raises(DataLost, match="could not read"):
        client.get(list(values))
    with pytest.raises(DataLost, match="could not write"):
        client.put({f"{key}.2": rows for key, rows in values.items()})
    names = [name for call in broken.batch_put_session_start.call_args_list for name in call.args[0]]
    assert set(real.batch_remove(names, True)) == {-704}  # not found, where an unfinished one gives -703


def test_a_second_write_is_refused_and_the_first_stands(client):
    client.put({"key": ["first"]})
    with pytest.raises(AlreadyWritten, match="key"):
        client.put({"key": ["second"]})
    assert client.get(["key"]) == [["first"]]


def test_a_missing_or_damaged_value_is_lost(client, deployed):
    class Damaged(Encoded):
        def write(self, into):
            super().write(into)[self.size - 1] ^= 1

    deployed.store.put([{"damaged": Damaged([noise(99)])}])
    for key in ("damaged", "missing"):
        with pytest.raises(DataLost, match=key):
            client.get([key])


def test_a_full_store_refuses_drops_nothing_and_takes_as_much_again_after_a_sweep(client, deployed):
    block, counts = noise(40 * MIB), []
    for _ in range(3):
        written = []
        with pytest.raises(StoreFull, match=r"data_plane\.capacity_gib"):
            for i in range(9):
                client.put({f"big{i}": [block[i:]]})
                written.append(i)
        assert all(np.array_equal(client.get([f"big{i}"])[0][0], block[i:]) for i in written)
        assert all(shard.outstanding_bytes == shard.peak_bytes <= CAPACITY for shard in deployed.sweep())
        counts.append(len(written))
    assert counts[0] >= 2 and len(set(counts)) == 1


def test_a_sweep_takes_only_its_prefix(client, deployed):
    client.put({"attempt.1/a": [1], "attempt.1/b": [2], "attempt.2/a": [3]})
    assert sum(shard.keys for shard in deployed.sweep("attempt.1")) == 2
    assert client.get(["attempt.2/a"]) == [[3]]
    with pytest.raises(DataLost):
        client.get(["attempt.1/a"])


def test_of_concurrent_writers_each_keeps_its_own_keys_and_one_wins_a_shared_one(client, deployed):
    def write(number, store):
        DataPlaneClient(store).put({f"{number}/{i}": [noise(5000, number * 99 + i)] for i in range(50)})
        try:
            DataPlaneClient(store).put({"shared": [number]})
        except AlreadyWritten:
            return []
        return [number]

    with ThreadPoolExecutor(3) as pool:
        winners = list(filter(None, pool.map(write, range(3), [deployed.open() for _ in range(3)])))
    assert client.get(["shared"]) == winners
    for number in range(3):
        values = client.get([f"{number}/{i}" for i in range(50)])
        assert all(np.array_equal(value, noise(5000, number * 99 + i)) for i, (value,) in enumerate(values))


def test_a_value_outlives_its_writer(client, deployed):
    writer = deployed.runtime.spawn("scorer", 0)

    def write(_, store, values):
        DataPlaneClient(store.open("127.0.0.1", None)).put(values)
        return os.getpid()

    write.__module__ = "__main__"  # so that it is sent whole
    pid = writer.handle.__ray_call__.remote(write, deployed.fleet._store, {"k": [noise(MIB)]}).future().result()
    os.kill(pid, signal.SIGKILL)
    assert writer.outcome(writer.submit("ping")).error
    assert np.array_equal(client.get(["k"])[0][0], noise(MIB))


def test_what_was_read_stays_as_it_is_through_later_writes_reads_and_sweeps(client, deployed):
    kept = []
    for seed, size in enumerate([9 * MIB, 999, 40 * MIB, 9 * MIB, 9 * MIB]):
        client.put({"k": [noise(size, seed)]})
        kept.append((client.get(["k"])[0][0][5:], noise(size, seed)[5:]))
        deployed.sweep()
    assert all(np.array_equal(*pair) for pair in kept)


def test_a_finished_call_holds_nothing_that_ray_would_have_to_release_while_it_shuts_down(deployed):
    import ray

    call = deployed.fleet._members["store"][0].actor.submit("ping")
    assert call.result().result == deployed.fleet.roster[0].pid
    wait_until(lambda: not any(isinstance(value, ray.ObjectRef) for value in list(vars(call).values())))


@pytest.mark.parametrize("victim", ["store", "master"])
def test_a_killed_store_loses_its_data_at_once_and_comes_back_empty(client, deployed, victim):
    if (deployed.backend, victim) == ("simple", "master"):
        pytest.skip("the simple store has no master")
    client.put({f"k{i}": [i] for i in range(9)})
    first = psutil.Process(deployed.fleet.roster[0].pid)
    (first if victim == "store" else next(p for p in first.children(True) if p.name() == "mooncake_master")).kill()
    with pytest.raises(DataLost):
        client.get([f"k{i}" for i in range(9)])
    deployed.fleet.revive()
    # Any rank may be the first to notice that the master is gone.
    first_noticed = next(each for each in deployed.fleet.take_replaced() if not each.is_bystander)
    assert ("master" if victim == "master" else "died") in first_noticed.cause
    deployed.store = deployed.open(deployed.store)
    DataPlaneClient(deployed.store).put({"k0": ["again"]})
    assert DataPlaneClient(deployed.store).get(["k0"]) == [["again"]]
