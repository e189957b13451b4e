import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.models.linear import has_onednn
from stepwell.workers.rollout.transformers.fused import FusedRunner, can_fuse
from tests.tiny import save_tiny_model

IDS = torch.arange(3, 200, 7)
LONG = IDS.repeat(8)
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 512}


def load(folder, seed):
    """With norms and biases that are not the ones and zeros of a new model."""
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def logits(fused, ids=IDS):
    tree = TreeAttention([(len(ids), [])], ids.device, torch.float32)
    return fused.head(fused.hidden_states(ids, tree.positions, tree))


def through_one_buffer(parameters):
    buffer = torch.empty(10**5)
    for name, parameter in parameters:
        yield name, buffer[: parameter.numel()].view_as(parameter).copy_(parameter)


@pytest.mark.parametrize("layout", ["torch", *["onednn", "prepacked"] * has_onednn()])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tied": False, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_act": "gelu", "num_key_value_heads": 4, "rope_parameters": YARN}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {"rms_norm_eps": 0.1}),
    ],
)
def test_logits_equal_those_of_transformers_before_and_after_new_weights(tmp_path, family, changes, layout):
    first, second = (load(save_tiny_model(tmp_path, family, **changes), seed) for seed in (1, 2))
    expected = [model(LONG[None]).logits[0] for model in (first, second)]
    assert can_fuse(first.config, layout)
    fused = FusedRunner(first, IDS.device, layout)
    assert not any(parameter.numel() for parameter in first.parameters())
    for length in (1, 2, 4, 5, 16, len(LONG)):  # the number of tokens chooses the kernels
        torch.testing.assert_close(logits(fused, LONG[:length]), expected[0][:length], atol=1e-4, rtol=0)
    fused.load(through_one_buffer(sorted(second.named_parameters(), key=lambda item: item[0][::-1])))
    torch.testing.assert_close(logits(fused), expected[1][: len(IDS)], atol=1e-4, rtol=0)


def test_a_family_that_transformers_builds_in_another_way_is_left_to_it(tmp_path, monkeypatch):
    config = load(save_tiny_model(tmp_path), 0).config
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x)))
    assert not can_fuse(config, "torch")
