"""Every layout against one rank. The functions that take a policy run on each rank."""

import math
import re
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from stepwell.configs.policy import ParallelConfig, SamplingConfig
from stepwell.errors import BadInput, RunFailed
from stepwell.workers.training import export
from tests.tiny import save_tiny_model
from tests.workers.training.ranks import run_on_ranks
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
    shard_of,
    snapshot,
    train_steps,
    weighted_loss,
)

LAYOUTS = {
    "one": ParallelConfig(),
    "data": ParallelConfig(data=2),
    "tensor": ParallelConfig(tensor=2),
    "sequence": ParallelConfig(tensor=2, sequence=True),
    "context": ParallelConfig(context=2),
    "data-tensor": ParallelConfig(data=2, tensor=2),
    "data-context": ParallelConfig(data=2, context=2),
    "context-tensor": ParallelConfig(context=2, tensor=2),
    "context-sequence": ParallelConfig(context=2, tensor=2, sequence=True),
}
MODELS = {
    "llama": {"intermediate_size": 62},  # which four ranks split unevenly
    "biased": {"family": "llama", "tied": False, "attention_bias": True, "mlp_bias": True},
}
TRUNCATED = replace(FORWARD, sampling=SamplingConfig(temperature=0.7, top_k=50))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda name: save_tiny_model(tmp_path_factory.mktemp(name), **MODELS.get(name, {"family": name})))


def run(layout, function, *args, **policy):
    parallel = LAYOUTS[layout]
    if parallel.ranks == 1:
        return [function(*args, parallel=parallel, **policy)]
    return run_on_ranks(parallel.ranks, function, *args, parallel=parallel, **policy)


def two_steps(folder, forward=FORWARD, **policy):
    trainer, replicas = make_trainer(folder, seed=2**62 + 1, **policy), policy["parallel"].data
    norms = train_steps(trainer, range(2), replicas, forward)
    batch = shard_of(trainer, 0, replicas)
    logprobs = {(s.group, s.advantage): x for s, x in zip(batch, trainer.logprobs(batch, FORWARD), strict=True)}
    return {
        "place": (trainer.replica, trainer.is_leader),
        "norms": norms,
        "weights": snapshot(trainer),
        "logprobs": logprobs,
        "tied": trainer.model.get_output_embeddings().weight is trainer.model.get_input_embeddings().weight,
    }


@cache
def on_one_rank(folder, lora=False, forward=FORWARD):
    return two_steps(folder, forward, parallel=ParallelConfig(), lora=LORA if lora else {})


def assert_like_one_rank(results, expected):
    for result in results:
        assert result["norms"] == results[0]["norms"] == pytest.approx(expected["norms"], rel=1e-4)
        assert list(result["weights"]) == list(expected["weights"])
        assert_close(result["weights"], expected["weights"])
        assert_close(result["logprobs"], {key: expected["logprobs"][key] for key in result["logprobs"]}, 1e-3)
        assert result["tied"] == expected["tied"]


def test_one_rank_trains_like_plain_transformers(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    adamw = torch.optim.AdamW(model.parameters(), **ADAMW.model_dump())
    expected = on_one_rank(tiny("llama"))
    for step, norm in enumerate(expected["norms"]):
        samples = make_samples(step)
        weighted_loss(samples, torch.cat(plain_logprobs(model, samples))).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item() == pytest.approx(norm, rel=1e-4)
        assert norm > 0.5
        adamw.step()
        adamw.zero_grad()
    assert_close(expected["weights"], dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        *[(layout, "llama") for layout in ("data", "tensor", "sequence", "context", "data-tensor", "context-sequence")],
        *[(layout, "qwen3") for layout in ("sequence", "data-tensor", "context-tensor")],
        *[("tensor", "qwen2"), ("sequence", "biased"), ("sequence", "mixtral"), ("context", "gpt2")],
        *[("data", family) for family in ("gemma2", "bloom")],
    ],
)
def test_every_layout_trains_like_one_rank(tiny, layout, model):
    results = run(layout, two_steps, tiny(model))
    assert_like_one_rank(results, on_one_rank(tiny(model)))
    size = len(results) // LAYOUTS[layout].data
    assert [result["place"] for result in results] == [(r // size, r % size == 0) for r in range(len(results))]


@pytest.mark.parametrize("layout", ["data-tensor", "data-context", "sequence"])
def test_every_layout_trains_adapters_like_one_rank(tiny, layout):
    results = run(layout, two_steps, tiny("biased"), lora=LORA, activation_checkpointing="tensor" in layout)
    assert_like_one_rank(results, on_one_rank(tiny("biased"), lora=True))


@pytest.mark.parametrize("layout", ["one", "context-sequence"])
def test_recomputing_and_offloading_change_nothing(tiny, layout):
    try:
        results = run(layout, two_steps, tiny("qwen3"), TRUNCATED, activation_checkpointing=True, cpu_offload=True)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    assert_like_one_rank(results, on_one_rank(tiny("qwen3"), forward=TRUNCATED))


@pytest.mark.parametrize(("layout", "model", "lora"), [("data", "gpt2", False), ("sequence", "qwen3", True)])
def test_bfloat16_follows_float32_and_keeps_fp32_masters(tiny, layout, model, lora):
    expected = on_one_rank(tiny(model), lora)
    for result in run(layout, two_steps, tiny(model), precision="bfloat16", lora=LORA if lora else {}):
        assert result["norms"] == pytest.approx(expected["norms"], rel=0.05)
        assert result["norms"] != pytest.approx(expected["norms"], rel=1e-5)
        assert all(x.dtype == torch.float32 and (x != x.bfloat16()).any() for x in result["weights"].values())


def edge_cases(folder, **policy):
    trainer = make_trainer(folder, **policy)
    before, batch = snapshot(trainer), make_samples(groups=[(1, [1])])
    assert trainer.logprobs([], FORWARD) == []
    assert trainer.train([], FORWARD, None, ADAMW, 1.0) == 0
    factor = math.nan if trainer.replica == 1 else 1.0
    with pytest.raises(RunFailed, match="not finite"):
        trainer.train(batch, FORWARD, lambda _, logprobs: factor * logprobs.full.sum(), ADAMW, 1.0)
    assert_identical(snapshot(trainer), before)
    return train_steps(trainer, range(2), policy["parallel"].data)


def test_no_batch_or_one_bad_replica_changes_nothing_on_any_rank(tiny):
    for norms in run("data", edge_cases, tiny("llama")):
        assert norms == pytest.approx(on_one_rank(tiny("llama"))["norms"], rel=1e-4)


def held_fractions(folder, **policy):
    trainer = make_trainer(folder, **policy)
    train_steps(trainer, [0], policy["parallel"].data)
    trainer.logprobs(make_samples(), FORWARD)
    parameters = list(trainer.model.parameters())
    moments = [trainer.optimizer.state[parameter]["exp_avg"] for parameter in parameters]
    total = 4 * sum(parameter.numel() for parameter in parameters)
    return [sum(x.to_local().untyped_storage().nbytes() for x in xs) / total for xs in (parameters, moments)]


@pytest.mark.parametrize("layout", ["tensor", "context"])
def test_a_rank_holds_only_its_share_of_weights_and_moments(tiny, layout):
    for fractions in run(layout, held_fractions, tiny("llama")):
        assert fractions == pytest.approx([1 / LAYOUTS[layout].ranks] * 2, abs=0.01)


def growth_while_loading(small, large, **policy):
    """Bytes by which this process's peak memory exceeds what it used before."""

    def measure(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    make_trainer(small, **policy)  # so that lazy imports are done
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = measure("VmRSS")
    make_trainer(large, **policy)
    return measure("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_holds_a_whole_copy_while_loading(tiny, tmp_path):
    save_tiny_model(tmp_path, hidden_size=256, intermediate_size=2048, num_hidden_layers=12)
    size = (tmp_path / "model.safetensors").stat().st_size
    assert max(run("data-tensor", growth_while_loading, tiny("llama"), tmp_path)) < 0.6 * size


def start(folder, **policy):
    try:
        return snapshot(make_trainer(folder, **policy))
    except BadInput as error:
        return str(error)


def test_ranks_start_from_several_bfloat16_files_and_refuse_missing_weights(tiny, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny("mixtral"), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    for weights in run("data", start, tmp_path):
        assert_identical(weights, {name: parameter.float() for name, parameter in model.named_parameters()})
    for path in tmp_path.glob("*.safetensors"):
        save_file({name: x.clone() for name, x in load_file(path).items() if name != "model.norm.weight"}, path)
    assert all("model.norm.weight" in message for message in run("data", start, tmp_path))


def resume(folder, source, steps, target, **policy):
    trainer = make_trainer(folder, **policy)
    if source:
        trainer.load(source)
    train_steps(trainer, steps, policy["parallel"].data)
    save_checkpoint(trainer, target)
    return snapshot(trainer)


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_a_checkpoint_goes_through_other_layouts_unchanged(tiny, tmp_path, lora):
    source = tmp_path / "first"
    run("one", resume, tiny("llama"), None, [0], source, lora=lora)
    for layout in ("data-tensor", "context", "sequence", "data-context", "one"):
        run(layout, resume, tiny("llama"), source, [], tmp_path / layout, lora=lora)
        source = tmp_path / layout
    assert contents(source) == contents(tmp_path / "first")


def test_ranks_go_on_from_a_checkpoint_bit_for_bit(tiny, tmp_path):
    layout = "data-tensor"
    run(layout, resume, tiny("qwen3"), None, range(2), tmp_path / "unbroken")
    run(layout, resume, tiny("qwen3"), None, range(1), tmp_path / "saved")
    run(layout, resume, tiny("qwen3"), tmp_path / "saved", range(1, 2), tmp_path / "resumed")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "unbroken")


def fail_to_load(folder, sources, **policy):
    trainer = make_trainer(folder, **policy)
    for source in sources:
        with pytest.raises(RunFailed, match="incomplete"):
            trainer.load(source)


def test_every_rank_notices_a_missing_part(tiny, tmp_path):
    run("data", resume, tiny("llama"), None, [0], tmp_path / "saved")
    damaged = [tmp_path / name for name in ("model.1-of-2", "optimizer.0-of-2", "optimizer.1-of-2")]
    for folder in damaged:
        shutil.copytree(tmp_path / "saved", folder)
        (folder / f"{folder.name}.safetensors").unlink()
    for layout in ("one", "data"):
        run(layout, fail_to_load, tiny("llama"), damaged)


def train_and_export(folder, target, **policy):
    trainer = make_trainer(folder, **policy)
    batch = make_samples()
    base = trainer.logprobs(batch, FORWARD, base_model=bool(policy["lora"]))
    train_steps(trainer, [0], policy["parallel"].data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "FILE_BYTES", 50_000)
        trainer.export(target / "whole")
    if policy["lora"]:
        trainer.export(target / "adapter", adapter=True)
        assert_identical(trainer.logprobs(batch, FORWARD, base_model=True), base)
    return trainer.logprobs(batch, FORWARD)


@pytest.mark.parametrize(("layout", "model", "lora"), [("data", "mixtral", {}), ("tensor", "llama", LORA)])
def test_ranks_export_for_plain_transformers_and_peft(tiny, tmp_path, layout, model, lora):
    logprobs = run(layout, train_and_export, tiny(model), tmp_path, lora=lora)[0]
    models = [AutoModelForCausalLM.from_pretrained(tmp_path / "whole")]
    if lora:
        from peft import PeftModel

        models.append(
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny(model)), tmp_path / "adapter")
        )
    for loaded in models:
        assert_close(plain_logprobs(loaded, make_samples()), logprobs)
    files = list((tmp_path / "whole").glob("*.safetensors"))
    assert len(files) > 1
    assert {name for path in files for name in load_file(path)} == load_file(tiny(model) / "model.safetensors").keys()


@pytest.mark.gpu
def test_offload_keeps_the_masters_and_moments_off_the_gpu(tiny):
    try:
        trainer = make_trainer(tiny("llama"), cpu_offload=True)
        assert train_steps(trainer, range(2)) == pytest.approx(on_one_rank(tiny("llama"))["norms"], rel=1e-3)
        moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
        assert {x.to_local().device.type for x in (*trainer.model.parameters(), *moments)} == {"cpu"}
    finally:
        dist.destroy_process_group()


def devices(folder, **policy):
    return {parameter.device.type for parameter in make_trainer(folder, **policy).model.parameters()}


@pytest.mark.gpu
def test_with_a_gpu_each_the_ranks_of_these_tests_use_them(tiny):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert run("tensor", devices, tiny("llama")) == [{"cuda"}] * 2
