import json
import math
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from stepwell.configs.policy import GenerationConfig, PolicyConfig, SamplingConfig
from stepwell.errors import RunFailed
from stepwell.workers.rollout.protocol import Request
from stepwell.workers.rollout.stops import StopStrings
from stepwell.workers.rollout.transformers.backend import TransformersGenerator
from stepwell.workers.rollout.transformers.fused import FusedRunner
from stepwell.workers.training.sample import Sample
from tests.tiny import FAMILIES, VOCAB_SIZE, save_tiny_model, tiny_tokenizer
from tests.workers.training.support import (
    LORA,
    make_samples,
    make_settings,
    make_trainer,
    train_steps,
    update,
    weights_of,
)

STOP_IDS = frozenset(range(2, VOCAB_SIZE, 16))
REQUESTS = [
    Request([1, 9, 0, 2, 77, 31, 200], range(6), 24),
    Request([1], [10, 11, 12], 20),
    Request(np.arange(5, 26, dtype=np.int32), [20], 1),
    Request([1, 4, 0, 0, 98, 13, 150], range(30, 35), 8),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda family="llama": save_tiny_model(tmp_path_factory.mktemp(family), family))


def make_generator(folder, batch_size=64, precision="float32", stop_strings=(), **policy):
    generation = GenerationConfig(batch_size=batch_size, stop_strings=stop_strings)
    policy = PolicyConfig(model_name="tiny", precision=precision, deterministic=True, generation=generation, **policy)
    return TransformersGenerator(folder, policy, threads=1)


def ids_of(groups):
    return [[reply.ids for reply in group] for group in groups]


def mismatch(folder, sampling, precision="float32"):
    groups = make_generator(folder, precision=precision).generate(REQUESTS, sampling, STOP_IDS)
    samples = [
        Sample(i, REQUESTS[i].prompt_ids, reply.ids, reply.logprobs, advantage=1.0)
        for i, group in enumerate(groups)
        for reply in group
    ]
    metrics = update(make_trainer(folder, precision=precision), samples, make_settings(sampling=sampling))
    return metrics["token_mult_prob_error"] - 1


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_replies_equal_those_of_transformers(tiny, family):
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    groups = make_generator(tiny(family)).generate(REQUESTS, None, STOP_IDS)
    for request, group in zip(REQUESTS, ids_of(groups), strict=True):
        ids = torch.tensor(request.prompt_ids, dtype=torch.long)[None]
        limits = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(STOP_IDS)}
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)
        assert group == [expected[0, ids.shape[1] :].tolist()] * len(request.seeds)


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingConfig(temperature=1.8),
        SamplingConfig(top_k=8),
        SamplingConfig(top_p=0.7),
        SamplingConfig(temperature=0.5, top_k=30, top_p=0.9),
    ],
    ids=str,
)
def test_sampler_and_trainer_agree_under_any_sampling(tiny, sampling):
    assert mismatch(tiny(), sampling) < 1e-5


def test_sampler_and_trainer_nearly_agree_in_bfloat16(tiny):
    assert mismatch(tiny(), SamplingConfig(), "bfloat16") < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "mistral"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("auto", 0.05)])
def test_sampler_and_trainer_agree_on_cuda(tiny, family, precision, tolerance):
    assert mismatch(tiny(family), SamplingConfig(), precision) < tolerance


def test_a_reply_ends_with_its_first_stop_token_or_at_its_limit(tiny):
    replies = make_generator(tiny()).generate([Request([1, 2, 50], range(300), 10)], SamplingConfig(), STOP_IDS)[0]
    for reply in replies:
        assert not STOP_IDS & set(reply.ids[:-1])
        assert len(reply.logprobs) == len(reply.ids) <= 10
        assert reply.finish_reason == ("stop" if reply.ids[-1] in STOP_IDS else "length")
        assert reply.finish_reason == "stop" or len(reply.ids) == 10
    assert {reply.ids[-1] for reply in replies if reply.finish_reason == "stop"} == STOP_IDS


def test_a_reply_ends_with_the_token_that_completes_a_stop_string(tiny):
    requests, text = [Request([1, 2, 50], range(20), 20)], tiny_tokenizer().decode
    free = ids_of(make_generator(tiny()).generate(requests, SamplingConfig(), ()))[0]
    pairs = (text(ids[i : i + 2]) for ids in free for i in (3, 9))
    strings = tuple(pair for pair in pairs if pair.isascii())
    replies = make_generator(tiny(), stop_strings=strings).generate(requests, SamplingConfig(), ())[0]
    for ids, reply in zip(free, replies, strict=True):
        end = next((n for n in range(1, 21) if any(string in text(ids[:n]) for string in strings)), None)
        assert (reply.ids, reply.finish_reason) == (ids[:end], "stop" if end else "length")
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}


@pytest.mark.parametrize("string", ["</answer>", " é€", "a<turn>"])
def test_a_stop_string_may_span_tokens_and_characters_may_too(tiny, string):
    ids, strings = tiny_tokenizer().encode(f"some text before it{string}"), StopStrings(tiny(), [string])
    assert [n for n in range(1, len(ids) + 1) if strings.end(ids[:n])] == [len(ids)]


@pytest.mark.parametrize("lora", [{}, LORA])
def test_sleep_frees_the_weights_and_keeps_only_frozen_ones_on_the_host(tiny, lora):
    generator, trainer = make_generator(tiny(), precision="bfloat16", lora=lora), make_trainer(tiny(), lora=lora)
    train_steps(trainer, range(2))
    generator.load_weights(weights_of(trainer))
    before, (trained, frozen) = generator.generate(REQUESTS, SamplingConfig(), STOP_IDS), generator._runner.weights()
    generator.sleep()
    generator.sleep()
    assert trained and bool(frozen) == bool(lora) and not any(x.untyped_storage().nbytes() for x in trained + frozen)
    generator.wake(with_cache=False)
    generator.load_weights(weights_of(trainer))
    generator.wake(with_cache=True)
    assert generator.generate(REQUESTS, SamplingConfig(), STOP_IDS) == before
    assert generator.describe()["deterministic"] == "True"


def test_frequencies_follow_the_models_distribution(tiny):
    draws = 8000
    request = Request([1, 40, 50], range(draws), 1)
    replies = make_generator(tiny(), draws).generate([request], SamplingConfig(temperature=0.7), ())[0]
    counts = torch.tensor([reply.ids[0] for reply in replies]).bincount(minlength=VOCAB_SIZE)
    logits = AutoModelForCausalLM.from_pretrained(tiny())(torch.tensor([request.prompt_ids])).logits[0, -1]
    expected = (logits / 0.7).softmax(-1) * draws
    assert ((counts - expected).abs() < 4.5 * (expected + 1).sqrt()).all()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_reply_depends_on_its_own_seed_only(tiny, family):
    together = ids_of(make_generator(tiny(family)).generate(REQUESTS, SamplingConfig(), STOP_IDS))
    for batch_size in (1, 4):
        generator = make_generator(tiny(family), batch_size)
        assert ids_of(generator.generate(REQUESTS[::-1], SamplingConfig(), STOP_IDS))[::-1] == together


def test_every_bit_of_a_seed_counts(tiny):
    request = Request([1], [0, *(1 << bit for bit in range(63))], 8)
    replies = make_generator(tiny()).generate([request], SamplingConfig(), ())[0]
    assert len({tuple(reply.ids) for reply in replies}) == 64


def test_a_prompt_is_read_once_and_a_finished_row_no_more(tiny, monkeypatch):
    generator, small = make_generator(tiny()), make_generator(tiny(), batch_size=4)
    forward, sizes = FusedRunner.hidden_states, []
    monkeypatch.setattr(
        FusedRunner, "hidden_states", lambda net, ids, *rest: sizes.append(len(ids)) or forward(net, ids, *rest)
    )
    groups = generator.generate(REQUESTS, SamplingConfig(), STOP_IDS)
    prompts = sum(len(request.prompt_ids) for request in REQUESTS)
    assert sum(sizes) == prompts + sum(len(reply.ids) - 1 for group in groups for reply in group)
    sizes.clear()
    small.generate([Request([1], range(10), 3)], SamplingConfig(), ())
    assert max(sizes) == 4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_start_that_prompts_have_in_common_is_read_once(tiny, family):
    start, generator = list(range(40, 52)), make_generator(tiny(family))
    ends = [[7], [7], [7, 9], [8, 3, 5], list(range(60, 100))]
    requests = [Request(start + end, [i, i + 10], 5) for i, end in enumerate(ends)]
    alone = [generator.generate([request], SamplingConfig(), ())[0] for request in requests]
    with mock.patch.object(generator._runner, "hidden_states", wraps=generator._runner.hidden_states) as forward:
        together = generator.generate(requests, SamplingConfig(), ())
    assert len(forward.call_args_list[0].args[0]) == len(start) + sum(map(len, ends))
    assert ids_of(together) == ids_of(alone)
    logprobs = [[reply.logprobs for group in groups for reply in group] for groups in (together, alone)]
    np.testing.assert_allclose(*logprobs, atol=1e-5)


def test_the_models_generation_config_has_no_say(tiny, tmp_path):
    config = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0, "eos_token_id": 7}
    (save_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    replies = [make_generator(folder).generate(REQUESTS, SamplingConfig(), ()) for folder in (tiny(), tmp_path)]
    assert replies[0] == replies[1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False), ("gpt2", True)])
def test_new_weights_leave_no_trace_of_the_old(tmp_path, precision, family, tied):
    start = save_tiny_model(tmp_path / "start", family, tied=tied)
    trainer, veteran = make_trainer(start, precision=precision), make_generator(start, precision=precision)
    before = veteran.generate(REQUESTS, SamplingConfig(), STOP_IDS)
    update(trainer, make_samples(), make_settings())
    trainer.export(tmp_path / "trained")
    fresh, exported = (make_generator(tmp_path / name, precision=precision) for name in ("start", "trained"))
    for generator in (veteran, fresh):
        sent = [(name, weight.to(trainer.compute_dtype, copy=True)) for name, weight in weights_of(trainer)]
        generator.load_weights(iter(sent))
        for _, weight in sent:
            weight.zero_()
    after = [generator.generate(REQUESTS, SamplingConfig(), STOP_IDS) for generator in (veteran, fresh, exported)]
    assert after[0] == after[1] == after[2] != before


def test_weights_must_cover_the_model_exactly(tiny):
    generator, weights = make_generator(tiny()), dict(weights_of(make_trainer(tiny())))
    with pytest.raises(RunFailed, match="stranger"):
        generator.load_weights((weights | {"stranger": torch.ones(1)}).items())
    with pytest.raises(RunFailed, match="shape"):
        generator.load_weights((weights | {"model.norm.weight": torch.ones(1)}).items())
    del weights["model.norm.weight"]
    with pytest.raises(RunFailed, match=r"model\.norm\.weight"):
        generator.load_weights(weights.items())


@pytest.mark.parametrize("sampling", [None, SamplingConfig()])
def test_non_finite_logits_fail_the_run(tiny, sampling):
    generator, weights = make_generator(tiny()), dict(weights_of(make_trainer(tiny())))
    weights["model.embed_tokens.weight"][-1] = math.nan
    generator.load_weights(weights.items())
    with pytest.raises(RunFailed, match="not finite"):
        generator.generate(REQUESTS, sampling, STOP_IDS)
