"""Every route, from real trainers on four ranks. A thread in a rank's process stands for a generator's rank."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import islice
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from stepwell.configs.policy import ParallelConfig
from stepwell.errors import DataLost
from stepwell.workers.training import fingerprint
from stepwell.workers.training.process_group import DistributedRanks
from stepwell.workers.training.sender import WeightSender
from stepwell.workers.transfer import buckets, shared_memory
from stepwell.workers.transfer.receiver import open_route
from stepwell.workers.transfer.routes import BroadcastRoute, IpcRoute, SharedMemoryRoute
from tests.optional import require
from tests.tiny import save_tiny_model
from tests.workers.training.megatron.on_ranks import make_megatron
from tests.workers.training.ranks import run_on_ranks
from tests.workers.training.support import assert_identical, make_trainer

BUCKET = 4096
"""The tiny models then take about ten buckets, and their embeddings more than two."""
TRAINERS = {
    "fsdp": ("llama", make_trainer, ParallelConfig(data=4)),
    "fsdp-tensor": ("llama", make_trainer, ParallelConfig(data=2, tensor=2)),
    "megatron": ("llama", make_megatron, ParallelConfig(tensor=2, pipeline=2)),
    "megatron-experts": ("qwen3_moe", make_megatron, ParallelConfig(expert=2, tensor=2, sequence=True)),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    require("megatron")
    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family, intermediate_size=62))


def on_four_ranks(function, tiny, trainer, *args):
    family, make, parallel = TRAINERS[trainer]
    return run_on_ranks(4, _with_trainer, function, make, tiny(family), parallel, args)


def _with_trainer(function, make, folder, parallel, args):
    trainer, ranks = make(folder, parallel=parallel), DistributedRanks()
    with mock.patch.object(buckets, "BUCKET_BYTES", BUCKET), ThreadPoolExecutor() as threads:
        return function(trainer, WeightSender(ranks, trainer.device, torch.bfloat16), ranks, threads, *args)


def copies(receiver, version, count=None):
    with closing(receiver.receive(version)) as tensors:
        return {name: tensor.cpu().clone() for name, tensor in islice(tensors, count)}


def connect(sender, ranks, threads, device, ipc, broadcast):
    """The ranks in `ipc` and in `broadcast` get a receiver of that kind. Returns this rank's, if any."""
    own = sender.listen("127.0.0.1", ipc=bool(ipc), broadcast=bool(broadcast))
    rendezvous, route = ranks.gather(own.rendezvous)[0], own.ipc if ranks.rank in ipc else None
    if ranks.rank in broadcast:
        route = BroadcastRoute(rendezvous, 1 + broadcast.index(ranks.rank), 1 + len(broadcast), 60)
    opening = route and threads.submit(open_route, route, device)
    sender.join_broadcast(BroadcastRoute(rendezvous, 0, 1 + len(broadcast), 60))
    return opening and opening.result()


def by_every_route(trainer, sender, ranks, threads):
    received = [copies(open_route(sender.share("shared", trainer.shards()), trainer.device), "shared")]
    for ipc, broadcast in (([0, 1, 2, 3], []), ([], [1, 2]), ([0, 3], [1])):
        receiver = connect(sender, ranks, threads, trainer.device, ipc, broadcast)
        for version in ("first", "second"):
            receiving = receiver and threads.submit(copies, receiver, version)
            sender.send(version, trainer.shards())
            received += [receiving.result()] if receiving else []
    return received


@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_route_delivers_the_model_in_the_generator_s_type(tiny, trainer):
    model = AutoModelForCausalLM.from_pretrained(tiny(TRAINERS[trainer][0]))
    results = on_four_ranks(by_every_route, tiny, trainer)
    assert list(map(len, results)) == [5, 7, 5, 5]
    for weights in (weights for result in results for weights in result):
        assert_identical(weights, {name: each.detach().bfloat16() for name, each in model.named_parameters()})


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made within it take at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def storages(tree):
            return {each.untyped_storage() for each in tree_leaves(tree) if isinstance(each, torch.Tensor)}

        result = operator(*args, **kwargs or {})
        self.live |= storages(result) - storages((args, kwargs))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def peaks(trainer, sender, ranks, threads, bucket):
    shards, receiver = trainer.shards(), connect(sender, ranks, threads, trainer.device, [], [1])
    # The chunk is to the bucket what it is on a GPU.
    chunks = dict.fromkeys(fingerprint._CHUNK, bucket * fingerprint._CHUNK["cuda"] // 2**26)
    with mock.patch.object(buckets, "BUCKET_BYTES", bucket), mock.patch.object(fingerprint, "_CHUNK", chunks):
        receiving = receiver and threads.submit(copies, receiver, "")
        with PeakBytes() as sync:
            sender.send("", shards)
        with PeakBytes() as hashing:
            fingerprint.fingerprint(shards, "sum", ranks, trainer.device)
    assert not receiving or receiving.result().keys() == shards.keys()
    return sync.peak, hashing.peak, [2 * shard.shape.numel() for shard in shards.values()]


@pytest.mark.parametrize("bucket", [BUCKET, 3 * BUCKET])
@pytest.mark.parametrize("trainer", ["fsdp-tensor", "megatron-experts"])
def test_beyond_its_shard_a_rank_holds_two_buckets_or_the_largest_weight(tiny, trainer, bucket):
    assert buckets.BUCKET_BYTES == 2**26
    for sync, hashing, sizes in on_four_ranks(peaks, tiny, trainer, bucket):
        limit = max(2 * bucket, *sizes)
        manifest = 3000  # rank 0 sends a few lines of text too
        assert max(sizes) <= sync <= limit + manifest < sum(sizes) * 0.6 and 0 < hashing <= 2 * bucket


def with_a_receiver_that_leaves(trainer, sender, ranks, threads, ipc, broadcast):
    receiver = connect(sender, ranks, threads, trainer.device, ipc, broadcast)
    receiving = receiver and threads.submit(copies, receiver, "", 3 if ranks.rank == 1 else None)
    try:
        sender.send("", trainer.shards())
    except DataLost:
        return "lost"
    return len(receiving.result()) if receiving else 0


@pytest.mark.parametrize(
    ("ipc", "broadcast", "outcomes"), [([1, 2], [], [0, "lost", 20, 0]), ([2], [1], ["lost", 3, 20, 0])]
)
def test_a_receiver_that_leaves_hangs_no_rank_and_spoils_no_other_route(tiny, ipc, broadcast, outcomes):
    assert on_four_ranks(with_a_receiver_that_leaves, tiny, "fsdp", ipc, broadcast) == outcomes


def with_a_receiver_that_can_t_open_the_arena(trainer, sender, ranks, threads):
    arenas = []
    for _ in range(2):
        receiver = connect(sender, ranks, threads, trainer.device, [0, 1, 2, 3], [])
        receiving = threads.submit(copies, receiver, "another version" if ranks.rank == 2 else "")
        with mock.patch("stepwell.workers.training.sender.gather_bucket") as gather, pytest.raises(DataLost):
            sender.send("", trainer.shards())
        assert isinstance(receiving.exception(), DataLost) and not gather.called
        arenas.append(sender._kept_arena)
    return arenas[0] is arenas[1] is not None


def test_a_refusal_at_the_start_stops_all_ranks_before_they_gather_and_costs_one_arena(tiny):
    assert all(on_four_ranks(with_a_receiver_that_can_t_open_the_arena, tiny, "fsdp"))


def test_shared_memory_is_read_only_while_it_holds_the_whole_version_that_is_asked_for(tiny_model):
    trainer = make_trainer(tiny_model)
    sender = WeightSender(DistributedRanks(), trainer.device, torch.float32)
    receiver = open_route(route := sender.share("1", trainer.shards()), trainer.device)
    assert sender.share("2", trainer.shards()) == route and copies(receiver, "2")
    with pytest.raises(DataLost, match="sent 2, not 1"):
        copies(receiver, "1")
    shared_memory.unseal(sender._segment)
    with pytest.raises(DataLost, match="no complete version"):
        copies(receiver, "2")


@pytest.mark.parametrize("route", [SharedMemoryRoute("/proc/0/fd/0"), IpcRoute("\0stepwell-nobody")])
def test_a_route_to_a_trainer_that_has_gone_is_lost_data(route):
    with pytest.raises(DataLost, match="the trainer's"):
        open_route(route, torch.device("cpu"))
