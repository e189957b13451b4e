import pytest
import torch
import torch.distributed as dist

from stepwell.workers.training.torch.shards import local
from tests.workers.training.support import LORA, assert_identical, make_trainer, snapshot, train_steps


def devices(trainer):
    state = [value for state in trainer.optimizer.state.values() for value in state.values()]
    return {local(tensor).device.type for tensor in (*trainer.model.parameters(), *trainer.model.buffers(), *state)}


@pytest.mark.parametrize(
    ("sharded", "lora"),
    [
        (False, {}),
        pytest.param(False, LORA, marks=pytest.mark.gpu),
        pytest.param(True, {}, marks=pytest.mark.gpu),
    ],
)
def test_a_trainer_leaves_the_gpu_between_steps_and_ends_with_the_same_weights(tiny_model, monkeypatch, sharded, lora):
    monkeypatch.setattr("stepwell.workers.training.torch.setup.is_sharded", lambda policy: sharded)
    try:
        steady, moving = (make_trainer(tiny_model, lora=lora) for _ in range(2))
        train_steps(steady, range(3))
        for step in range(3):
            moving.offload()
            moving.offload()
            assert devices(moving) == {"cpu"}
            moving.onload()
            assert devices(moving) == {"cuda" if torch.cuda.is_available() else "cpu"}
            train_steps(moving, [step])
        assert_identical(snapshot(moving), snapshot(steady))
    finally:
        if sharded:
            dist.destroy_process_group()
