"""The fused CPU path, and merged prefixes, against transformers and autograd on one sample at a time."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from stepwell.configs.policy import PolicyConfig, SamplingConfig
from stepwell.workers.models import linear
from stepwell.workers.models.row_layout import merge_prefixes
from stepwell.workers.training.backends import trainer_class
from stepwell.workers.training.sample import Sample
from stepwell.workers.training.torch import train
from stepwell.workers.training.torch.fused import attention, head
from stepwell.workers.training.torch.fused.model import can_fuse
from tests.tiny import PAD, VOCAB_SIZE, save_tiny_model
from tests.workers.training.support import (
    ADAMW,
    FORWARD,
    assert_close,
    assert_identical,
    make_samples,
    make_trainer,
    plain_logprobs,
    snapshot,
    weighted_loss,
)

SHARED = [
    Sample(group, prompt, reply, advantage=advantage)
    for group, prompt in enumerate(([7, 8, 9, 10], [7, 8, 11], [7, 8]))
    for reply, advantage in (([9, 10, 9, 5], 1.0), ([9, 10, 9, 5], -0.3), ([9, 10, 4], 0.7), ([11, PAD, 3], -2.0))
]
"""Prompts that begin alike, equal replies, and replies that continue into another group's prompt."""
SAMPLES = [*make_samples(), *SHARED]


def save_model(folder, family="llama"):
    """With norms and biases that are not 1 and 0, which would hide their misuse."""
    path, generator = save_tiny_model(folder, family) / "model.safetensors", torch.Generator().manual_seed(0)
    weights = load_file(path)
    moved = {name: x + 0.3 * torch.randn(x.shape, generator=generator) * (x.ndim == 1) for name, x in weights.items()}
    save_file(moved, path, {"format": "pt"})
    return folder


def gradients(trainer, samples, forward=FORWARD):
    def loss(positions, logprobs):
        return weighted_loss([samples[i] for i in positions], logprobs.truncated)

    trainer.model.zero_grad()
    train.accumulate_gradients(trainer._network, samples, forward, loss)
    return {name: each.grad.clone() for name, each in trainer.model.named_parameters() if each.grad is not None}


def assert_as_transformers(trainer, folder, samples=SAMPLES):
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = plain_logprobs(model, samples)
    weighted_loss(samples, torch.cat(expected)).backward()
    assert_close(trainer.logprobs(samples, FORWARD), expected, 2e-5)
    gradients(trainer, samples[:2])  # whose values stay in the buffer
    for name, found in gradients(trainer, samples).items():
        wanted = model.get_parameter(name).grad
        assert (found - wanted).norm() <= 1e-4 * wanted.norm() + 1e-7, name


@pytest.fixture(autouse=True)
def on_the_cpu_in_several_blocks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(head, "BLOCK", VOCAB_SIZE // 3 - 1)


@pytest.mark.parametrize(
    ("family", "onednn", "max_scores"),
    [("llama", True, 2**22), ("qwen2", False, 2**22), ("qwen3", True, 2**22), ("qwen2", True, 0)],
)
def test_fused_logprobs_and_gradients_are_those_of_transformers(tmp_path, monkeypatch, family, onednn, max_scores):
    monkeypatch.setattr(linear, "_HAS_AVX512", onednn)
    monkeypatch.setattr(attention, "MAX_SCORES", max_scores)
    monkeypatch.setattr(attention, "_WORTH_COMPILING", 0)
    trainer = make_trainer(save_model(tmp_path, family))
    monkeypatch.setattr(train, "last_hidden_states", None)  # the other path
    assert_as_transformers(trainer, tmp_path)
    assert len(gradients(trainer, SHARED)) == len(list(trainer.model.parameters()))


@pytest.mark.parametrize("family", ["gpt2", "mistral", "lfm2"])
def test_other_models_agree_too_when_prefixes_are_shared(tmp_path, family):
    assert_as_transformers(make_trainer(save_model(tmp_path, family)), tmp_path, SHARED)


def test_a_micro_batch_with_no_trained_token_gives_gradients_of_zero(tmp_path):
    untrained = [replace(each, is_generated=[False] * len(each.reply_ids)) for each in SHARED]
    found = gradients(make_trainer(save_tiny_model(tmp_path)), untrained)
    assert found and not any(each.any() for each in found.values())


def test_a_shared_prefix_goes_through_the_model_once(tmp_path):
    trainer, lengths = make_trainer(save_tiny_model(tmp_path)), []
    trainer.model.model.rotary_emb.register_forward_hook(lambda _, inputs, output: lengths.append(output[0].shape[1]))
    trainer.logprobs(SHARED, FORWARD)
    inputs = [(*each.prompt_ids, *each.reply_ids[:-1]) for each in SHARED]
    assert lengths == [len({ids[: end + 1] for ids in inputs for end in range(len(ids))})]


def test_equal_tokens_with_other_histories_stay_apart():
    kept, places = merge_prefixes([(2, [2, 0, 2]), (2, [1])], [5, 6, 7, 8, 7, 9, 6, 6, 7])
    assert (kept, places) == ([0, 1, 2, 3, 5, 6, 7, 8], [0, 1, 2, 3, 2, 4, 5, 6, 7])


def test_top_k_takes_the_fused_layers_and_the_plain_head(tmp_path):
    fused, plain = make_trainer(save_model(tmp_path)), make_trainer(tmp_path)
    plain._network = replace(plain._network, fused=None)
    forward = replace(FORWARD, sampling=SamplingConfig(top_k=20))
    assert_close(gradients(fused, SAMPLES, forward), gradients(plain, SAMPLES, forward), 1e-5)


def test_a_frozen_model_rounds_as_the_trained_one_does_in_its_update(tmp_path):
    trainer, seen = make_trainer(save_model(tmp_path)), {}

    def loss(positions, logprobs):
        seen.update(zip(positions, logprobs.full.split([len(SAMPLES[i].reply_ids) for i in positions]), strict=True))
        return logprobs.full.sum()

    trainer.train(SAMPLES, FORWARD, loss, ADAMW, None)
    frozen = make_trainer(tmp_path, trainable=False).logprobs(SAMPLES, FORWARD)
    assert_identical(frozen, [seen[i] for i in range(len(SAMPLES))])


def trainer_of_a_user(folder):
    policy = PolicyConfig(model_name="tiny", precision="float32", worker_extension_cls="lab.Worker")
    return trainer_class(policy)(folder, policy, threads=1)


def test_a_user_s_optimizer_hook_sees_clipped_gradients(tmp_path):
    trainer, norms = trainer_of_a_user(save_tiny_model(tmp_path)), []
    trainer.optimizer.register_step_pre_hook(
        lambda *_: norms.append(
            torch.nn.utils.get_total_norm([each.grad for each in trainer.model.parameters()]).item()
        )
    )
    assert trainer.train(SHARED, FORWARD, lambda _, x: x.full.sum(), ADAMW, 0.5) > 1
    assert norms == [pytest.approx(0.5)]


@pytest.mark.parametrize("change", ["freeze", "gradient hook", "forward hook", "patched class"])
def test_a_user_s_change_to_the_model_is_heeded(tmp_path, monkeypatch, change):
    trainer = trainer_of_a_user(save_tiny_model(tmp_path))
    mlp, before = trainer.model.model.layers[0].mlp, snapshot(trainer)
    match change:
        case "freeze":
            mlp.up_proj.weight.requires_grad_(False)
        case "gradient hook":
            mlp.up_proj.weight.register_hook(torch.zeros_like)
        case "forward hook":
            mlp.register_forward_hook(lambda _, inputs, output: 0 * output)
        case "patched class":
            monkeypatch.setattr(type(mlp), "forward", lambda _, hidden: hidden)
    trainer.train(SHARED, FORWARD, lambda _, x: x.full.sum(), ADAMW.model_copy(update={"weight_decay": 0}), 1.0)
    assert torch.equal(mlp.up_proj.weight, before["model.layers.0.mlp.up_proj.weight"])
    assert not torch.equal(trainer.model.model.norm.weight, before["model.norm.weight"])


def test_a_model_that_computes_otherwise_is_not_fused(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path)
    assert can_fuse(AutoConfig.from_pretrained(folder))
    assert not can_fuse(AutoConfig.from_pretrained(folder, hidden_act="gelu"))
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert not can_fuse(AutoConfig.from_pretrained(folder))


def test_batched_products_stay_float32_and_torch_s_setting_comes_back():
    left, before = torch.randn(4, 200, 64), torch.backends.mkldnn.matmul.fp32_precision
    with linear.batched_products_by_onednn():
        found = left @ left.mT
    assert_close(found.double(), left.double() @ left.double().mT, 1e-3)  # bfloat16 is off by 0.1
    assert torch.backends.mkldnn.matmul.fp32_precision == before
