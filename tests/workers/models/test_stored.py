"""Slices of stored weights are those of transformers' own."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from stepwell.workers.models.skeleton import stored_weights
from tests.tiny import save_tiny_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_any_slice_equals_that_of_transformers_weight(tmp_path, family, dtype):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "whole", family, tied=False), dtype=dtype)
    model.save_pretrained(tmp_path / "parts", max_shard_size="30KB")
    expected = model.state_dict()
    for name, shape, stored in stored_weights(tmp_path / "parts"):
        weight = expected.pop(name)
        assert shape == list(weight.shape)
        for start, stop in ((0, 4), (0, 2), (2, 4), (1, 3)):
            index = tuple(slice(size * start // 4, size * stop // 4) for size in shape)
            assert stored[index].equal(weight[index]), name
        assert stored[...].equal(weight) and stored[...].dtype == dtype
    assert not expected
