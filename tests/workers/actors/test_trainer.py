"""The trainer worker on several ranks, with a store of its own in each."""

from unittest import mock

import numpy as np
import pytest

from stepwell.configs.loader import recipe_from
from stepwell.dataplane.meta import KVBatchMeta, SampleKey
from stepwell.dataplane.stores.simple import SimpleStore
from stepwell.records.schema import Inputs, ModelInfo
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.actors.extension import build_trainer
from tests.workers.training.ranks import run_on_ranks
from tests.workers.training.support import LORA, assert_close, make_samples, snapshot

GROUPS = [(9, [1, 40, 7, 2]), (3, [5, 5, 1, 19]), (23, [3, 12, 30, 8]), (4, [6, 6, 6, 6])]


def start(model, folder, parallel, kl, **policy):
    policy |= {"model_name": str(model), "parallel": parallel, "optimizer": {"lr": 1e-2, "eps": 1e-3}}
    policy |= {"train_global_batch_size": 8, "max_total_sequence_length": 64, "train_mb_tokens": 64}
    settings = {"data": {"train": "ages"}, "env": {"rewards": ["ages"]}, "loss_fn": {"reference_policy_kl_penalty": kl}}
    inputs = Inputs(model=ModelInfo(name=str(model), revision="", folder=str(model)), data={}, reward_code={})
    worker = build_trainer(WorkerSetup(recipe_from(settings | {"policy": policy}), inputs, folder, 1))
    worker.connect(SimpleStore.in_this_process(), "")
    return worker


def put_batch(worker, step):
    """The last group has no signal, and one sample is unscorable."""
    samples = make_samples(step, GROUPS)
    for group in range(4):
        own = samples[4 * group : 4 * group + 4]
        columns = {"completion_ids": [s.reply_ids for s in own], "sampler_logprobs": [s.sampler_logprobs for s in own]}
        worker.client.write_groups({f"{step}/{group}": columns | {"prompt_ids": [own[0].prompt_ids]}})
    return KVBatchMeta(
        [SampleKey(f"{step}/{i // 4}", i % 4) for i in range(16)],
        {name: name for name in (*columns, "prompt_ids")},
        [len(s.prompt_ids) for s in samples],
        [len(s.reply_ids) for s in samples],
        {"group": [s.group for s in samples], "advantage": [None, *(s.advantage for s in samples[1:12]), 0, 0, 0, 0]},
    )


def two_steps(model, folder, parallel):
    worker = start(model, folder, parallel, 0)
    with mock.patch.object(worker.client, "read", wraps=worker.client.read) as read:
        receipts = [worker.update(n, put_batch(worker, n), "", worker.recipe.update_settings()) for n in (1, 2)]
    keys = [key for call in read.call_args_list for key in call.args[0].keys]
    worker.save_checkpoint(2)
    worker.poll_checkpoint(wait=True)
    return receipts, snapshot(worker.backend), keys


@pytest.mark.parametrize("parallel", [{"data": 2}, {"data": 2, "tensor": 2}])
def test_ranks_fetch_their_own_shard_and_end_where_one_rank_does(tiny_model, tmp_path, parallel):
    receipts, weights, keys = two_steps(tiny_model, tmp_path / "one", {})
    results = run_on_ranks(2 * len(parallel), two_steps, tiny_model, tmp_path / "many", parallel)
    for theirs, their_weights, their_keys in results:
        assert theirs == results[0][0] and 0 < len(their_keys) < len(keys)
        assert [receipt.metrics for receipt in theirs] == [pytest.approx(r.metrics, rel=1e-4) for r in receipts]
        assert_close(their_weights, weights)
    assert sorted(results[0][2] + results[-1][2]) == sorted(keys) and len(keys) == 22
    alone = start(tiny_model, tmp_path / "many", {}, 0)
    alone._fingerprint_kind = results[0][0][1].fingerprint_kind  # as a run's commits would tell it
    assert alone.load_checkpoint(2).version == results[0][0][1].version
    assert (receipts[0].fingerprint_kind, alone._fingerprint_kind) == ("xxh3", "sum")


def reference_column(model, folder, parallel):
    worker = start(model, folder, parallel, 0.1, lora=LORA)
    worker.add_reference_logprobs(put_batch(worker, 1), "x")
    keys = [key for key in worker._store.shards[0]._numbers if key.endswith("@x")]
    return {key: np.concatenate(rows) for key, rows in zip(keys, worker.client.get(keys), strict=True)}


@pytest.mark.parametrize(("parallel", "writers"), [({"tensor": 2}, [0]), ({"data": 2, "tensor": 2}, [0, 2])])
def test_one_leader_of_each_replica_writes(tiny_model, tmp_path, parallel, writers):
    written = run_on_ranks(2 * len(parallel), reference_column, tiny_model, tmp_path, parallel)
    assert [rank for rank, part in enumerate(written) if part] == writers and sum(map(len, written)) == 4
    assert_close({k: v for part in written for k, v in part.items()}, reference_column(tiny_model, tmp_path, {}))
