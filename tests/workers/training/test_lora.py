import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from stepwell.configs.policy import PolicyConfig
from stepwell.errors import RunFailed
from stepwell.workers.rollout.protocol import Request
from stepwell.workers.rollout.transformers.backend import TransformersGenerator
from stepwell.workers.training.sample import Sample
from tests.tiny import save_tiny_model
from tests.workers.training.support import (
    ADAMW,
    FORWARD,
    LORA,
    assert_close,
    assert_identical,
    contents,
    make_samples,
    make_trainer,
    plain_logprobs,
    save_checkpoint,
    snapshot,
    train_steps,
    weighted_loss,
    weights_of,
)


def with_peft(folder, adapter, **options):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), adapter, **options).eval()


def test_adapters_train_as_in_plain_peft(tiny_model, tmp_path):
    trainer = make_trainer(tiny_model, lora=LORA)
    trainer.export(tmp_path, adapter=True)
    model = with_peft(tiny_model, tmp_path, is_trainable=True)
    trained = {name.removeprefix("base_model.model."): x for name, x in model.named_parameters() if x.requires_grad}
    adamw = torch.optim.AdamW(trained.values(), **ADAMW.model_dump())
    for step, norm in enumerate(train_steps(trainer, range(2))):
        weighted_loss(make_samples(step), torch.cat(plain_logprobs(model, make_samples(step)))).backward()
        assert torch.nn.utils.clip_grad_norm_(trained.values(), 0.5).item() == pytest.approx(norm, rel=1e-4)
        adamw.step()
        adamw.zero_grad()
    assert len(trained) == 2 * 7 * 2
    assert_close(snapshot(trainer), trained)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen2", ["q_proj", "layers.1.mlp.down_proj"]), ("gpt2", []), ("mixtral", []), ("bloom", [])],
)
def test_both_exports_give_the_trained_policy_and_leave_the_trainer_alone(tmp_path, family, targets):
    start, batch = save_tiny_model(tmp_path / "start", family), make_samples()
    trainer = make_trainer(start, lora=LORA | {"target_modules": targets})
    train_steps(trainer, [0])
    logprobs = trainer.logprobs(batch, FORWARD)
    trainer.export(tmp_path / "merged")
    trainer.export(tmp_path / "adapter", adapter=True)
    assert_identical(trainer.logprobs(batch, FORWARD), logprobs)
    for model in (AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), with_peft(start, tmp_path / "adapter")):
        assert_close(plain_logprobs(model, batch), logprobs)
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "tiny"
    assert not targets or len(config["target_modules"]) == 3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_base_model_stays_the_starting_model(tiny_model, precision):
    trainer, batch = make_trainer(tiny_model, lora=LORA, precision=precision), make_samples()
    # A frozen model has no adapters. With this setting it takes the same path, which is never the fused one.
    start = make_trainer(tiny_model, trainable=False, lora=LORA, precision=precision).logprobs(batch, FORWARD)
    assert_identical(trainer.logprobs(batch, FORWARD), start)
    train_steps(trainer, [0])
    assert_identical(trainer.logprobs(batch, FORWARD, base_model=True), start)
    assert (torch.cat(trainer.logprobs(batch, FORWARD)) - torch.cat(start)).abs().mean() > 0.01


def test_a_trainer_without_adapters_has_no_base_model_and_no_adapter_to_export(tiny_model, tmp_path):
    trainer = make_trainer(tiny_model)
    with pytest.raises(ValueError, match="adapters"):
        trainer.logprobs(make_samples(), FORWARD, base_model=True)
    with pytest.raises(ValueError, match="adapters"):
        trainer.export(tmp_path, adapter=True)


def test_the_whole_seed_and_nothing_else_decides_the_first_adapters(tiny_model):
    first, again, other = (snapshot(make_trainer(tiny_model, seed=seed, lora=LORA)) for seed in (1, 1, 1 + 2**62))
    assert_identical(first, again)
    assert all(torch.equal(first[name], other[name]) == ("lora_B" in name) for name in first)


def test_a_checkpoint_holds_only_adapters_and_resumes_bit_for_bit(tiny_model, tmp_path):
    unbroken, resumed = (make_trainer(tiny_model, seed=seed, lora=LORA) for seed in range(2))
    train_steps(unbroken, [0])
    save_checkpoint(unbroken, tmp_path)
    assert contents(tmp_path).keys() == {"model.safetensors", "optimizer.safetensors"}
    assert all(".lora_" in name for path in tmp_path.iterdir() for name in load_file(path))
    resumed.load(tmp_path)
    assert train_steps(resumed, [1, 2]) == train_steps(unbroken, [1, 2])
    assert_identical(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_generator_is_the_base_model_until_it_takes_adapters(tmp_path, family):
    trainer = make_trainer(save_tiny_model(tmp_path, family), lora=LORA)
    train_steps(trainer, [0])
    generator = TransformersGenerator(
        tmp_path, PolicyConfig(model_name="tiny", precision="float32", lora=LORA), threads=1
    )
    for base_model in (True, False):
        (replies,) = generator.generate([Request([1, 9, 77], range(3), 8)], FORWARD.sampling, ())
        batch = [Sample(0, [1, 9, 77], reply.ids, reply.logprobs, 1.0) for reply in replies]
        expected = trainer.logprobs(batch, FORWARD, base_model=base_model)
        assert_close([torch.tensor(reply.logprobs) for reply in replies], expected)
        generator.load_weights(weights_of(trainer))
    with pytest.raises(RunFailed, match="lora_A"):
        generator.load_weights(list(weights_of(trainer))[1:])
