"""Frozen weights are held in the compute type, and no computed bit shows it."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from stepwell.workers.models.compute import move_to_device
from stepwell.workers.models.frozen import is_stored_in_bfloat16
from stepwell.workers.training.torch import setup
from tests.tiny import FAMILIES, save_tiny_model
from tests.workers.training.ranks import run_on_ranks
from tests.workers.training.support import (
    FORWARD,
    LORA,
    assert_identical,
    make_samples,
    make_trainer,
    snapshot,
    train_steps,
)

LAYOUTS = [{"data": 2}, {"tensor": 2}]


def in_bfloat16(folder):
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def types_of_matrices(trainer):
    named = trainer.model.named_parameters()
    return {p.dtype for name, p in named if "layers." in name and p.ndim == 2 and not p.requires_grad}


def compare_reference(folder, **policy):
    """A trainer holds the same model in fp32. The stored weights are fp32, so narrowing does round them."""
    held, frozen = (make_trainer(folder, trains, precision="bfloat16", **policy) for trains in (True, False))
    assert {p.dtype for p in held.model.parameters()} == {torch.float32}
    assert {p.dtype for p in frozen.model.parameters()} == {torch.float32, torch.bfloat16}
    assert_identical(frozen.logprobs(make_samples(), FORWARD), held.logprobs(make_samples(), FORWARD))


def compare_lora(folder, exports, **policy):
    def run(name):
        trainer = make_trainer(folder, precision="bfloat16", lora=LORA, **policy)
        start = snapshot(trainer)
        norms = train_steps(trainer, [0, 1], policy.get("parallel", {}).get("data", 1))
        assert all(not torch.equal(start[key], value) for key, value in snapshot(trainer).items())
        trainer.export(exports / name)
        logprobs = [trainer.logprobs(make_samples(), FORWARD, base_model=base) for base in (False, True)]
        return types_of_matrices(trainer), (norms, snapshot(trainer), logprobs)

    types, found = run("narrow")
    with mock.patch.object(setup, "is_stored_in_bfloat16", return_value=False):
        wide_types, expected = run("wide")
    assert (types, wide_types) == ({torch.bfloat16}, {torch.float32})
    assert_identical(found, expected)


def assert_same_exports(folder):
    assert_identical(*(load_file(folder / name / "model.safetensors") for name in ("narrow", "wide")))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_gives_the_logprobs_of_the_model_held_in_fp32(tmp_path, family):
    compare_reference(save_tiny_model(tmp_path, family, tied=family != "qwen3"))


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", LAYOUTS[0]), ("qwen2", LAYOUTS[1])])
def test_a_sharded_reference_does_too(tmp_path, family, layout):
    run_on_ranks(2, compare_reference, save_tiny_model(tmp_path, family), parallel=layout)


@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_and_exports_as_on_a_base_held_in_fp32(tmp_path, tied):
    compare_lora(in_bfloat16(save_tiny_model(tmp_path / "base", "qwen2", tied=tied)), tmp_path)
    assert_same_exports(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_lora_does_too(tmp_path, layout):
    run_on_ranks(2, compare_lora, in_bfloat16(save_tiny_model(tmp_path / "base", "qwen2")), tmp_path, parallel=layout)
    assert_same_exports(tmp_path)


def test_a_base_stored_in_fp32_stays_so_whatever_its_config_says(tmp_path):
    config = json.loads((save_tiny_model(tmp_path) / "config.json").read_text())
    assert not is_stored_in_bfloat16(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert types_of_matrices(make_trainer(tmp_path, precision="bfloat16", lora=LORA)) == {torch.float32}


def test_weights_are_narrowed_before_they_move_to_the_device(tiny_model, monkeypatch):
    moved = []

    def move(model, compute):
        moved.append(model.model.layers[0].mlp.up_proj.weight.dtype)
        return move_to_device(model, compute)

    monkeypatch.setattr(setup, "move_to_device", move)
    make_trainer(tiny_model, False, precision="bfloat16")
    assert moved == [torch.bfloat16]
