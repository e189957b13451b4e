import pytest
import torch

from stepwell.configs.policy import ParallelConfig
from stepwell.workers.training.optimizer import MOMENTS
from stepwell.workers.training.torch.shards import local
from tests.workers.training.ranks import run_on_ranks
from tests.workers.training.support import LORA, assert_identical, make_trainer, snapshot, train_steps


def held(tensors):
    return {local(tensor).untyped_storage().nbytes() > 0 for tensor in tensors}


def steps_around_offloads(folder, parallel, **policy):
    steady, moving = (make_trainer(folder, parallel=parallel, **policy) for _ in range(2))
    for step in range(3):
        moments = [state[key] for state in moving.optimizer.state.values() for key in MOMENTS]
        moving.keep_on_gpu(weights=True, optimizer=False)
        assert held(moments) == ({False} if step else set())
        assert_identical(snapshot(moving), snapshot(steady))
        for _ in range(2):
            moving.keep_on_gpu(weights=False, optimizer=False)
        assert held(moving.model.parameters()) == {False}
        junk = [torch.full_like(x, torch.nan) for x in snapshot(steady).values()]  # takes the memory that was freed
        for _ in range(2):
            moving.keep_on_gpu(weights=True, optimizer=True)
        del junk
        assert train_steps(moving, [step], parallel.replicas) == train_steps(steady, [step], parallel.replicas)
    assert_identical(snapshot(moving), snapshot(steady))


@pytest.mark.parametrize("lora", [{}, LORA])
@pytest.mark.parametrize("layout", [{}, {"data": 2, "tensor": 2}])
def test_a_trainer_leaves_its_device_between_steps_and_ends_with_the_same_weights(tiny_model, layout, lora):
    parallel = ParallelConfig(**layout)
    if layout:
        run_on_ranks(parallel.ranks, steps_around_offloads, tiny_model, parallel, lora=lora)
    else:
        steps_around_offloads(tiny_model, parallel, lora=lora)
