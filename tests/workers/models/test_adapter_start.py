"""A PEFT adapter as the starting model. peft, with the adapter unmerged, is the reference."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from stepwell.errors import BadInput
from stepwell.flows.inputs import find_model
from stepwell.workers.training import merge_adapter as program
from tests.inprocess import train
from tests.project import final_state
from tests.tiny import VOCAB_SIZE, save_tiny_model, tiny_tokenizer
from tests.workers.training.starts import edit_json, save_multimodal
from tests.workers.training.support import (
    FORWARD,
    LORA,
    assert_close,
    make_samples,
    make_trainer,
    plain_logprobs,
    train_steps,
)

SAMPLES = make_samples()[:3]
SOME = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "down_proj"]}


def save_adapter(folder, base, config, auto=AutoModelForCausalLM, rows=None):
    """Returns its logprobs."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_pretrained(base)
        model.resize_token_embeddings(rows, mean_resizing=False)
        before = plain_logprobs(model, SAMPLES)
        model = get_peft_model(model, config).eval()
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(folder)
        after = plain_logprobs(model, SAMPLES)
    assert not torch.allclose(before[1], after[1], atol=0.01)
    return after


@pytest.mark.parametrize(
    ("config", "is_plain"),
    [
        (LoraConfig(**SOME, use_rslora=True, rank_pattern={"q_proj": 5}), True),
        (LoraConfig(**SOME, use_dora=True), False),
        (LoraConfig(**SOME, modules_to_save=["lm_head"]), False),
        (LoraConfig(**SOME | {"target_modules": ["lm_head"]}), False),
        (IA3Config(task_type="CAUSAL_LM"), False),
    ],
    ids=["lora", "dora", "a whole head", "on a tied head", "ia3"],
)
def test_training_goes_on_from_it_and_a_new_adapter_loads_by_itself(tmp_path, tiny_model, config, is_plain):
    logprobs = save_adapter(tmp_path / "adapter", tiny_model, config)
    program.merge_adapter(tmp_path / "adapter", tiny_model, tmp_path / "merged")
    trainer = make_trainer(tmp_path / "merged", lora=LORA | {"target_modules": ["q_proj", "v_proj"]})
    assert_close(trainer.logprobs(SAMPLES, FORWARD), logprobs)

    train_steps(trainer, range(2))
    trainer.export(tmp_path / "new", adapter=True)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "new")
    assert_close(plain_logprobs(loaded, SAMPLES), trainer.logprobs(SAMPLES, FORWARD))
    assert loaded.active_peft_config.base_model_name_or_path == str(tiny_model if is_plain else tmp_path / "merged")


def test_its_added_tokens_and_its_template_come_along(tmp_path, tiny_model):
    config = LoraConfig(**SOME, modules_to_save=["embed_tokens", "lm_head"])
    logprobs = save_adapter(tmp_path / "adapter", tiny_model, config, rows=VOCAB_SIZE + 8)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "<new>{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    program.merge_adapter(tmp_path / "adapter", tiny_model, tmp_path / "merged")
    assert_close(plain_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), SAMPLES), logprobs)
    chat = AutoTokenizer.from_pretrained(tmp_path / "merged").apply_chat_template([{"role": "user", "content": ""}])
    assert chat["input_ids"] == [VOCAB_SIZE]


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_it_may_be_of_a_whole_multimodal_model_or_of_its_text_part(tmp_path, auto):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    logprobs = save_adapter(tmp_path / "adapter", base, LoraConfig(**SOME), auto)
    program.merge_adapter(tmp_path / "adapter", base, tmp_path / "merged")
    assert_close(make_trainer(tmp_path / "merged").logprobs(SAMPLES, FORWARD), logprobs)
    assert load_file(tmp_path / "merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


def test_one_that_does_not_fit_its_base_or_is_a_soft_prompt_is_refused(tmp_path, tiny_model):
    save_adapter(tmp_path / "adapter", tiny_model, LoraConfig(**SOME))
    for changes in ({"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}):
        other = save_tiny_model(tmp_path / "other", **changes)
        assert "Check base_model_name_or_path" in program._main(tmp_path / "adapter", other, tmp_path / "merged")
    edit_json(tmp_path / "adapter/adapter_config.json", layer_replication=[[0, 2], [1, 2]])
    assert "adds layers" in program._main(tmp_path / "adapter", tiny_model, tmp_path / "merged")
    soft = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), soft).save_pretrained(tmp_path / "soft")
    assert "holds a soft prompt" in program._main(tmp_path / "soft", tiny_model, tmp_path / "merged")


def test_a_base_that_is_missing_or_in_doubt_is_refused_with_the_remedy(project, tiny_model):
    save_adapter(adapter := project.folder / "adapter", tiny_model, LoraConfig(**SOME))
    for base, message in [
        ("/on/another/machine", r"no folder /on/another/machine.\n.*base_model_name_or_path in .*adapter_config.json"),
        (str(adapter), "is an adapter too"),
        (None, "names no base model"),
    ]:
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(BadInput, match=message):
            find_model(project.recipe(f"policy.model_name={adapter}"))
    shutil.copytree(tiny_model, adapter, dirs_exist_ok=True)
    with pytest.raises(BadInput, match="both a whole model and an adapter"):
        find_model(project.recipe(f"policy.model_name={adapter}"))


def test_a_run_goes_on_with_the_same_weights_after_the_merged_model_is_deleted(project, tiny_model, prefect):
    save_adapter(adapter := project.folder / "adapter", tiny_model, LoraConfig(**SOME))
    settings = f"policy.model_name={adapter}", "policy.lora.enabled=true", "checkpointing.export_dtype=bfloat16"
    train(project.recipe(*settings, "grpo.max_num_steps=2"), project.folder / "unbroken")
    train(project.recipe(*settings, "grpo.max_num_steps=1"), project.run_dir)
    shutil.rmtree(project.journal.starts.last().inputs.model.folder)
    runtime = train(project.recipe(*settings, "grpo.max_num_steps=2"), project.run_dir)

    assert "so the copy in" in runtime.warnings[0]
    assert len({commit.fingerprint for commit in project.journal.commits}) == 2
    assert final_state(project.run_dir) == final_state(project.folder / "unbroken")
    assert {each.dtype for each in load_file(project.journal.model / "model.safetensors").values()} == {torch.bfloat16}
    exported = json.loads((project.journal.adapter / "adapter_config.json").read_text())
    assert (exported["base_model_name_or_path"], exported["r"]) == (str(tiny_model), 2 + 8)
