import pytest
from transformers import AutoModelForCausalLM

from stepwell.configs.policy import PolicyConfig
from stepwell.workers.memory.reader import read_shape
from stepwell.workers.models.lora import add_adapters, trained_parameters
from stepwell.workers.models.packed import enable_packing
from tests.tiny import FAMILIES, save_tiny_model
from tests.workers.memory.models import write_config


@pytest.mark.parametrize(
    ("name", "billions", "without_embeddings"),
    [
        ("Qwen/Qwen2.5-0.5B-Instruct", 0.49, 0.36),
        ("Qwen/Qwen2.5-Math-1.5B-Instruct", 1.54, 1.31),
        ("Qwen/Qwen3-1.7B", 1.7, 1.4),
        ("Qwen/Qwen3-8B", 8.2, 6.95),
        ("Qwen/Qwen3-30B-A3B", 30.5, 29.9),
    ],
)
def test_a_config_alone_gives_the_published_number_of_parameters(tmp_path, name, billions, without_embeddings):
    shape = read_shape(write_config(tmp_path, name), PolicyConfig(model_name=name))
    found = shape.parameters, shape.parameters - shape.outside_layers
    for count, published in zip(found, (billions, without_embeddings), strict=True):
        assert round(count / 1e9, len(str(published).partition(".")[2])) == published
    assert shape.is_packed and shape.is_stored_in_bfloat16


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shape_is_that_of_the_loaded_model(tmp_path, family):
    targets = ["in_proj"] if family == "mamba" else []
    policy = PolicyConfig(model_name="tiny", lora={"enabled": True, "dim": 3, "target_modules": targets})
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, family))
    shape = read_shape(tmp_path, policy)
    assert (shape.parameters, shape.is_packed) == (model.num_parameters(), enable_packing(model))
    assert shape.head == model.get_output_embeddings().weight.numel() <= shape.outside_layers < shape.parameters
    assert shape.mlp > 0
    assert (shape.experts > 0) == (shape.experts_per_token > 0) == (family in ("qwen3_moe", "mixtral", "gpt_oss"))
    assert shape.attention_layers == {"mamba": 0, "lfm2": 1}.get(family, 2)
    add_adapters(model, policy)
    assert shape.adapters(3) == sum(each.numel() for each in trained_parameters(model).values())
