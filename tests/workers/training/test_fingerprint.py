import struct
from unittest import mock

import pytest
import torch
import xxhash
from transformers import AutoModelForCausalLM

from stepwell.configs.policy import ParallelConfig
from stepwell.records.ranks import Ranks
from stepwell.workers.training import fingerprint as module
from stepwell.workers.training.process_group import DistributedRanks
from stepwell.workers.transfer.shards import Block, Shard
from tests.optional import require
from tests.tiny import save_tiny_model
from tests.workers.training.megatron.on_ranks import make_megatron
from tests.workers.training.ranks import run_on_ranks
from tests.workers.training.support import LORA, fingerprint_of, make_trainer, snapshot, train_steps


def in_plain_python(weights):
    total = 0
    for name, tensor in weights.items():
        seed = xxhash.xxh3_64_intdigest(name.encode())
        for index, (bits,) in enumerate(struct.iter_unpack("<i", tensor.detach().numpy().tobytes())):
            state = ((seed + index * 0x9E3779B97F4A7C15) ^ bits) % 2**64
            for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                state = state * factor % 2**64
                state ^= state >> 32
            total += state
    return f"{total % 2**64:016x}"


def both_kinds(make, folder, steps=0, **policy):
    trainer = make(folder, **policy)
    train_steps(trainer, range(steps), policy["parallel"].replicas)
    with mock.patch.object(module, "_CHUNK", dict.fromkeys(module._CHUNK, 500)):
        found = [module.fingerprint(trainer.shards(), k, DistributedRanks(), trainer.device) for k in ("sum", "xxh3")]
    return found, snapshot(trainer)


@pytest.mark.parametrize(
    ("make", "family", "parallel"),
    [
        (make_trainer, "llama", {"data": 4}),
        (make_trainer, "llama", {"data": 2, "tensor": 2}),
        (make_trainer, "qwen3_moe", {"data": 2, "context": 2}),
        (make_megatron, "llama", {"data": 2, "pipeline": 2}),
        (make_megatron, "llama", {"context": 2, "tensor": 2}),
        (make_megatron, "qwen3_moe", {"expert": 2, "tensor": 2, "sequence": True}),
    ],
)
def test_every_layout_and_backend_gives_the_fingerprint_of_the_model_s_files(tmp_path, make, family, parallel):
    require("megatron")
    folder = save_tiny_model(tmp_path, family, intermediate_size=62)
    weights = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    for found, _ in run_on_ranks(4, both_kinds, make, folder, parallel=ParallelConfig(**parallel)):
        assert found == [in_plain_python(weights), fingerprint_of(weights)]


def test_with_lora_it_is_of_the_trained_adapters(tiny_model):
    parallel = ParallelConfig(data=2, tensor=2)
    for found, weights in run_on_ranks(4, both_kinds, make_trainer, tiny_model, 2, parallel=parallel, lora=LORA):
        assert found[0] == in_plain_python(weights) and all(".lora_" in name for name in weights)


def test_any_change_of_a_bit_a_place_or_a_name_shows():
    weight = torch.tensor([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]])
    flips = [weight.view(torch.int32) ^ one << bit for one in torch.eye(6).long().view(6, 2, 3) for bit in range(32)]
    variants = [{"a": each.int().view(torch.float32)} for each in flips]
    variants += [{"a": weight}, {"b": weight}, {"a": weight.flip(0)}, {"a": weight.flip(1)}]
    variants += [{"a": weight, "b": -weight}, {"a": -weight, "b": weight}]
    assert len({fingerprint_of(each, "sum") for each in variants}) == len(variants)


@pytest.mark.parametrize(
    ("size", "device", "kind"), [(1, "cpu", "xxh3"), (2, "cpu", "sum"), (1, "meta", "sum"), (8, "meta", "sum")]
)
def test_only_one_rank_on_a_cpu_takes_xxh3(size, device, kind):
    shards = {"a": Shard(torch.Size([2]), [Block((range(2),), torch.empty(2, device=device), False)])}
    with mock.patch.object(Ranks, "size", size):
        assert module.fastest_kind(Ranks(), shards) == kind
