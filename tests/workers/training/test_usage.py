import pytest
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from stepwell.workers.training.sample import SampleMeta
from stepwell.workers.training.usage import ModelFlops, peak_flops
from tests.tiny import save_tiny_model
from tests.workers.training.support import make_samples, make_trainer, plain_logprobs


def flops_of(folder, samples, is_lora=False):
    trainer = make_trainer(folder)
    return ModelFlops(trainer.model.config, trainer.shards(with_frozen=True), is_lora=is_lora).of(samples)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_flops_are_those_that_torch_counts_with_half_of_the_attention_masked(tmp_path, family):
    folder, length = save_tiny_model(tmp_path, family), 100
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        plain_logprobs(model, make_samples(groups=[(1, [length])]))[0].sum().backward()
    attention = sum(count for operator, count in counter.get_flop_counts()["Global"].items() if "bmm" in str(operator))
    expected = counter.get_total_flops() - attention / 2
    assert flops_of(folder, [SampleMeta(0, 1, length, length, 1)]) == pytest.approx(expected, rel=0.01)


def test_a_group_s_prompt_counts_once_and_frozen_weights_need_no_gradient(tiny_model):
    one, prompt_alone = SampleMeta(0, 50, 9, 9, 1), SampleMeta(0, 50, 1, 1, 1)
    both = flops_of(tiny_model, [one, one, prompt_alone, prompt_alone])
    assert both < flops_of(tiny_model, [one, one._replace(group=1)])
    assert 2 / 3 < flops_of(tiny_model, [one], is_lora=True) / flops_of(tiny_model, [one]) < 0.8


@pytest.mark.parametrize(
    ("gpu", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_gpu_s_peak_is_found_by_whole_words(gpu, tflops):
    assert peak_flops(gpu) == (tflops and tflops * 1e12)
