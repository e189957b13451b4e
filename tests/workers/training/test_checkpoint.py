import errno
import json
import resource
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepwell.errors import RunFailed
from stepwell.workers.training.torch.backend import TorchTrainer
from tests.tiny import CHAT_TEMPLATE, save_tiny_model
from tests.workers.training.support import (
    assert_identical,
    contents,
    make_samples,
    make_settings,
    make_trainer,
    save_checkpoint,
    snapshot,
    update,
)


def train(trainer, steps):
    return [update(trainer, make_samples(step), make_settings(micro_batch_tokens=128)) for step in steps]


@pytest.mark.parametrize(
    ("family", "precision", "saved_at"),
    [("llama", "float32", 0), ("llama", "float32", 3), ("qwen3", "bfloat16", 3), ("mixtral", "float32", 3)],
)
def test_training_goes_on_from_a_checkpoint_bit_for_bit(tmp_path, family, precision, saved_at):
    start = save_tiny_model(tmp_path / "start", family)
    unbroken, resumed = (make_trainer(start, precision=precision) for _ in range(2))
    train(unbroken, range(saved_at))
    save_checkpoint(unbroken, tmp_path / "saved")
    train(resumed, [99])
    resumed.load(tmp_path / "saved")
    for path in [*(tmp_path / "saved").glob("*.safetensors"), start / "model.safetensors"]:
        path.write_bytes(bytes(path.stat().st_size))
    shutil.rmtree(tmp_path / "saved")

    assert train(resumed, range(saved_at, 8)) == train(unbroken, range(saved_at, 8))
    save_checkpoint(unbroken, tmp_path / "unbroken")
    save_checkpoint(resumed, tmp_path / "resumed")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("mixtral", False)])
@pytest.mark.parametrize("write", [save_checkpoint, TorchTrainer.export])
def test_plain_transformers_loads_the_fp32_weights_with_their_ties(tmp_path, family, tied, write):
    start = save_tiny_model(tmp_path / "start", family, tied=tied)
    AutoModelForCausalLM.from_pretrained(start, dtype=torch.bfloat16).save_pretrained(start)
    trainer = make_trainer(start, precision="bfloat16")
    train(trainer, [0])
    write(trainer, tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_identical(dict(model.named_parameters()), snapshot(trainer))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert "stepwell" not in (tmp_path / "out" / "config.json").read_text()


def test_the_export_keeps_the_tokenizer_and_even_an_inconsistent_generation_config(tmp_path):
    start = save_tiny_model(tmp_path / "start")
    generation = {"eos_token_id": [2, 3], "do_sample": False, "temperature": 0.6}
    (start / "generation_config.json").write_text(json.dumps(generation))
    make_trainer(start).export(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text()) == generation
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == CHAT_TEMPLATE
    assert tokenizer("Hi").input_ids == AutoTokenizer.from_pretrained(start)("Hi").input_ids


@pytest.fixture
def saved(tmp_path):
    trainer = make_trainer(save_tiny_model(tmp_path / "start"))
    train(trainer, [0])
    save_checkpoint(trainer, tmp_path / "saved")
    return trainer, tmp_path / "saved"


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("model.safetensors", "model.norm.weight"),
        ("optimizer.safetensors", "model.norm.weight.step"),
        ("optimizer.safetensors", "model.norm.weight.exp_avg_sq"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_an_error(saved, file, name):
    trainer, folder = saved
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / file).items() if key != name}
    for damaged in (tensors, tensors | {name: torch.ones(1)}):
        save_file(damaged, folder / file)
        with pytest.raises(RunFailed, match=name):
            trainer.load(folder)


def test_a_truncated_or_missing_file_is_an_error(saved):
    trainer, folder = saved
    path = folder / "optimizer.safetensors"
    for damage in (lambda: path.write_bytes(path.read_bytes()[:-8]), path.unlink):
        damage()
        with pytest.raises(RunFailed, match=path.name):
            trainer.load(folder)


@pytest.mark.parametrize("write", [save_checkpoint, TorchTrainer.export])
def test_a_failed_write_keeps_its_error_number(saved, tmp_path, write):
    # A file size limit stands in for a full disk, whose ENOSPC takes the same way.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write(saved[0], tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
