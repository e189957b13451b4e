import pytest
from transformers import AutoConfig

from stepwell.configs.policy import PolicyConfig
from stepwell.errors import BadInput
from stepwell.workers.training.torch.layout import check_layout
from tests.tiny import FAMILIES

DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


def check(folder, family, config, **policy):
    """The weights' file is empty, so nothing can have read it."""
    AutoConfig.for_model(family, **FAMILIES.get(family, FAMILIES["llama"]) | config).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    check_layout(folder, PolicyConfig(model_name="tiny", **policy))


def test_default_settings_are_not_checked_at_all(tmp_path):
    check_layout(tmp_path / "missing", PolicyConfig(model_name="tiny"))


def test_a_70b_model_is_checked_without_memory_for_it(tmp_path):
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = heads | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    check(tmp_path, "llama", config, parallel={"data": 4, "context": 2, "tensor": 8, "sequence": True})


@pytest.mark.parametrize(
    ("family", "config", "parallel", "message"),
    [
        ("llama", {}, {"tensor": 3}, "tensor is 3, but the model has 4 attention heads"),
        ("llama", {}, {"tensor": 4}, "tensor is 4, but the model has 2 key-value heads"),
        ("llama", {"intermediate_size": 63}, {"tensor": 2}, "63 units in .*gate_proj"),
        ("llama", {}, {"tensor": 2, "context": 4}, "context x tensor is 8, but the model has 4 attention heads"),
        ("llama", DYNAMIC_ROPE, {"context": 2}, "context: dynamic rotary scaling"),
        ("gpt2", {}, {"tensor": 2}, "tensor: gpt2 has no plan"),
        ("phi3", {}, {"tensor": 2}, "tensor: phi3 has no plan"),
        ("mistral", {}, {"context": 2}, "context needs packed rows.*policy.parallel.data"),
        ("granite", {}, {"tensor": 2}, "tensor needs packed rows"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, {"data": 2}, "needs unquantized weights"),
    ],
)
def test_a_layout_that_the_model_cannot_take_is_refused(tmp_path, family, config, parallel, message):
    with pytest.raises(BadInput, match=message):
        check(tmp_path, family, config, parallel=parallel)


@pytest.mark.parametrize("target", ["proj", "lm_head", "embed_tokens", "mlp"])
def test_an_adapter_target_must_be_a_linear_layer_below_the_head(tmp_path, target):
    with pytest.raises(BadInput, match=f"target_modules: {target} .* down_proj, gate_proj"):
        check(tmp_path, "llama", {}, lora={"enabled": True, "target_modules": ["q_proj", target]})


def test_what_peft_refuses_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match=r"peft can't adapt .*target_modules"):
        check(tmp_path, "mamba", {}, lora={"enabled": True})
