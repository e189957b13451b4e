"""The objectives of SFT and DPO on several ranks, against one rank. Whole runs compare that with TRL."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from stepwell.configs.offline import DpoConfig, SftConfig
from stepwell.configs.policy import ParallelConfig, SamplingConfig
from stepwell.workers.training.objectives import objective_for
from stepwell.workers.training.sharded_batch import ShardedBatch
from stepwell.workers.training.update import measure
from tests.optional import require
from tests.workers.training.megatron.on_ranks import make_megatron
from tests.workers.training.ranks import run_on_ranks
from tests.workers.training.support import (
    ADAMW,
    assert_close,
    make_samples,
    make_settings,
    make_trainer,
    snapshot,
    update,
)

PAIRS = [(9, [40, 37]), (1, [5, 1]), (23, [3, 12])]
"""The first is too long for one micro-batch, and the heaviest shard would be lighter if it were split."""


def samples():
    return [
        replace(each, advantage=None, chosen=i % 2 == 0, is_generated=np.arange(len(each.reply_ids)) % 3 != 1)
        for i, each in enumerate(make_samples(groups=PAIRS))
    ]


def train_and_measure(make, folder, **policy):
    """A replica has nothing to do in the last step."""
    trainer, found = make(folder, **policy), []
    for config, batch in (
        (SftConfig(), samples()),
        (DpoConfig(sft_loss_weight=0.1), samples()),
        (DpoConfig(), samples()[:2]),
    ):
        settings = make_settings(loss=config.loss, optimizer=ADAMW, sampling=SamplingConfig(), micro_batch_tokens=64)
        measured = measure(ShardedBatch.of(trainer, batch), objective_for(settings), settings)
        found.append(update(trainer, batch, settings))
        assert measured == pytest.approx({name: found[-1][name] for name in measured}, rel=1e-4)
    return found, snapshot(trainer)


@cache
def on_one_rank(folder):
    return train_and_measure(make_trainer, folder)


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        *[(make_trainer, layout) for layout in ("data", "tensor", "context")],
        *[(make_megatron, layout) for layout in ("data", "pipeline", "tensor")],
    ],
)
def test_sft_and_dpo_train_like_one_rank(tiny_model, make, layout):
    if make is make_megatron:
        require("megatron")
    expected, weights = on_one_rank(tiny_model)
    for found, ours in run_on_ranks(2, train_and_measure, make, tiny_model, parallel=ParallelConfig(**{layout: 2})):
        assert found == [pytest.approx(each, rel=1e-3) for each in expected]
        assert_close(ours, weights)
