"""An export means to each of its readers what it meant to the trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from stepwell.errors import BadInput
from stepwell.workers.rollout.vllm.check import check_vllm
from stepwell.workers.training.export_tokenizer import replace_chat_template
from tests.tiny import BOS, CHAT_TEMPLATE, save_tiny_model
from tests.workers.training.starts import (
    MULTIMODAL,
    PROCESSOR,
    edit_json,
    edit_weights,
    quantize_to_fp8,
    save_multimodal,
    save_mxfp4,
)
from tests.workers.training.support import (
    FORWARD,
    assert_close,
    assert_identical,
    make_samples,
    make_trainer,
    plain_logprobs,
    save_checkpoint,
    snapshot,
    train_steps,
)

TRANSFORMERS_4 = Path(sys.prefix, "transformers-4")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
IDS = list(range(5, 200, 3))
DRAFT_LAYERS = {"mtp.fc.weight": torch.ones(2, 2), "model.layers.2.enorm.weight": torch.ones(2)}
TEXT = "Hi <turn> there"

READ_WITH_TRANSFORMERS_4 = f"""
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([dict(role="user", content={TEXT!r})])
    logprobs = model(torch.tensor([{IDS}])).logits[0, -1].log_softmax(-1).tolist()
    print(json.dumps([info["missing_keys"], tokenizer({TEXT!r}).input_ids, chat, logprobs]))
"""

READ_WITH_VLLM = """
import json, sys
from stepwell.workers.rollout.vllm.environment import prepare_import
prepare_import()
from vllm.config import ModelConfig
found = [ModelConfig(folder, skip_tokenizer_init=True) for folder in sys.argv[1:]]
print(json.dumps([
    [each.architecture, each.runner_type, each.quantization, each.hf_text_config.rope_parameters] for each in found
]))
"""


def run_program(text, folders, **env):
    done = subprocess.run([sys.executable, "-c", text, *folders], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def exported(start, **options):
    """Trains a step, and checks that this transformers gets the trainer's logprobs from the export."""
    trainer, folder = make_trainer(start), start.with_name(f"{start.name}-export")
    before = snapshot(trainer)
    train_steps(trainer, [0])
    assert any(not torch.equal(before[name], tensor) for name, tensor in snapshot(trainer).items())
    trainer.export(folder, **options)
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    logprobs = [each.cpu() for each in trainer.logprobs(make_samples(), FORWARD)]
    assert_close(plain_logprobs(model, make_samples()), logprobs, 2e-4)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("starts")
    older = save_tiny_model(root / "older", "qwen3")
    edit_json(older / "config.json", "rope_parameters", "dtype", rope_theta=77.0, rope_scaling=YARN, of_the_maker=1)
    save_tiny_model(root / "newer", "qwen3_moe", rope_parameters=YARN | {"rope_theta": 77.0})
    quantize_to_fp8(save_tiny_model(root / "fp8", "qwen3"))
    save_mxfp4(root / "mxfp4")
    edit_weights(
        save_tiny_model(root / "another head", "qwen3"),
        lambda all: all | {"lm_head.weight": all["model.embed_tokens.weight"].flip(0)} | DRAFT_LAYERS,
    )
    edit_weights(  # as transformers 5 saves it
        save_multimodal(root / "gemma3 saved again", "gemma3"),
        lambda all: {name.replace("vision_model.", ""): each for name, each in all.items()},
    )
    for family in MULTIMODAL:
        save_multimodal(root / family, family)
    return {start.name: (start, exported(start)) for start in sorted(root.iterdir())}


def test_every_field_of_the_start_is_kept(exports):
    start, export = exports["older"]
    assert config_of(export).items() >= config_of(start).items()
    assert "rope_parameters" not in config_of(export)


def test_layers_for_speculative_decoding_are_kept(exports):
    weights = weights_of(exports["another head"][1])
    assert_identical({name: weights[name] for name in DRAFT_LAYERS}, DRAFT_LAYERS)


def test_transformers_4_gets_the_same_logprobs_and_tokens(exports):
    if not TRANSFORMERS_4.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the packages of tests/transformers-4.txt")
    folders = [export for name, (_, export) in exports.items() if not name.startswith("qwen3_5")]  # which it lacks
    lines = run_program(READ_WITH_TRANSFORMERS_4, folders, PYTHONPATH=str(TRANSFORMERS_4))
    for folder, line in zip(folders, lines, strict=True):
        missing, plain, chat, logprobs = json.loads(line)
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        assert (missing, plain) == ([], tokenizer(TEXT).input_ids) and plain[0] == BOS
        assert chat == tokenizer.apply_chat_template([{"role": "user", "content": TEXT}])["input_ids"]
        assert_close(torch.tensor(logprobs), model(torch.tensor([IDS])).logits[0, -1].log_softmax(-1))


@pytest.mark.extended
def test_vllm_resolves_a_generator_with_plain_weights_and_the_same_positions(exports):
    names = ["older", "fp8", "qwen3_5"]
    found = json.loads(run_program(READ_WITH_VLLM, [exports[name][1] for name in names])[-1])
    for name, (architecture, runner, quantization, rope) in zip(names, found, strict=True):
        start = exports[name][0]
        assert ([architecture], runner, quantization) == (config_of(start)["architectures"], "generate", None)
        assert rope.items() >= AutoModelForCausalLM.from_pretrained(start).config.rope_parameters.items()


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_model_keeps_its_class_its_names_its_tower_and_its_processor(exports, family):
    start, export = exports[family]
    assert config_of(export)["architectures"] == config_of(start)["architectures"]
    assert json.loads((export / "preprocessor_config.json").read_text()) == PROCESSOR
    before, after = weights_of(start), weights_of(export)
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    tower = [name for name in before if "vis" in name]
    assert tower and all(torch.equal(before[name], after[name]) for name in tower)
    whole = AutoModelForImageTextToText.from_pretrained(export)
    samples = make_samples()[:1]
    assert_close(plain_logprobs(whole, samples), plain_logprobs(AutoModelForCausalLM.from_pretrained(export), samples))


@pytest.mark.parametrize(
    "quantized",
    [
        lambda folder: quantize_to_fp8(save_tiny_model(folder, "qwen3_moe")),
        lambda folder: quantize_to_fp8(save_multimodal(folder, "qwen3_5")),
        save_mxfp4,
    ],
    ids=["fp8", "fp8 with a tower", "mxfp4"],
)
def test_a_quantized_start_becomes_the_fp32_weights_that_it_stands_for(tmp_path, quantized):
    meant = quantized(tmp_path / "start")
    trainer = make_trainer(tmp_path / "start")
    assert {(each.dtype, each.requires_grad) for each in trainer.model.parameters()} == {(torch.float32, True)}
    trainer.export(tmp_path / "export")
    save_checkpoint(trainer, tmp_path / "checkpoint")
    weights = weights_of(tmp_path / "export")
    assert_close({name: weights[name] for name in meant}, meant, 1e-7)
    assert not any("scale" in name or "_blocks" in name for name in weights)
    assert not any("quant" in (tmp_path / name / "config.json").read_text() for name in ("export", "checkpoint"))
    with pytest.raises(BadInput, match=r"is quantized.*backend=transformers"):
        check_vllm(tmp_path / "start", trainer._policy)


def test_a_bfloat16_export_is_the_rounded_weights_in_half_the_bytes(tmp_path):
    trainer = make_trainer(save_multimodal(tmp_path / "start", "qwen3_5"))
    train_steps(trainer, [0])
    trainer.export(tmp_path / "full")
    trainer.export(tmp_path / "half", dtype=torch.bfloat16)
    full = weights_of(tmp_path / "full")
    assert_identical(weights_of(tmp_path / "half"), {name: each.bfloat16() for name, each in full.items()})
    config = config_of(tmp_path / "half")
    assert {each[key] for each in (config, config["text_config"]) for key in ("dtype", "torch_dtype")} == {"bfloat16"}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16


def test_a_classifier_with_tied_embeddings_is_exported_as_the_causal_model_that_was_trained(tmp_path):
    start = save_tiny_model(tmp_path / "start")
    edit_json(start / "config.json", architectures=["LlamaForSequenceClassification"], auto_map={"AutoModel": "a.B"})
    config = config_of(exported(start))
    assert config["architectures"] == ["LlamaForCausalLM"] and "auto_map" not in config


def test_a_template_stays_where_older_readers_look_and_is_replaced_there_too(tmp_path):
    start = save_tiny_model(tmp_path / "start")
    (start / "chat_template.jinja").unlink()
    edit_json(start / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    (start / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    make_trainer(start).export(export := tmp_path / "export")

    def templates():
        files = ("tokenizer_config.json", "chat_template.json")
        older = {json.loads((export / name).read_text())["chat_template"] for name in files}
        return older | {AutoTokenizer.from_pretrained(export).chat_template}

    assert templates() == {CHAT_TEMPLATE}
    replace_chat_template(export, "Q: {{ messages[0].content }}")
    assert templates() == {"Q: {{ messages[0].content }}"}


def test_a_bfloat16_export_keeps_the_weights_that_transformers_holds_in_fp32(tmp_path, monkeypatch):
    trainer = make_trainer(save_tiny_model(tmp_path / "start"))
    monkeypatch.setattr(type(trainer.model), "_keep_in_fp32_modules_strict", ["model.norm"])
    trainer.export(tmp_path / "half", dtype=torch.bfloat16)
    exact = [name for name, each in weights_of(tmp_path / "half").items() if each.dtype == torch.float32]
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype=torch.bfloat16)
    assert exact == [name for name, each in loaded.named_parameters() if each.dtype == torch.float32] != []
