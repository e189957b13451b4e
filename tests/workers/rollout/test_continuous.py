import os
import random
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from stepwell.configs.policy import GenerationConfig, PolicyConfig, SamplingConfig
from stepwell.errors import RunFailed
from stepwell.workers.rollout.protocol import Request, TurnRequest
from stepwell.workers.rollout.transformers import backend, continuous
from stepwell.workers.rollout.transformers.backend import TransformersGenerator
from stepwell.workers.rollout.transformers.invariant import BatchInvariant
from stepwell.workers.rollout.transformers.paged import PAGE
from stepwell.workers.rollout.transformers.products import BlockProducts
from tests.tiny import FAMILIES, VOCAB_SIZE, save_tiny_model, tiny_tokenizer
from tests.workers.fake_cuda import fake_gpu
from tests.workers.training.support import LORA

STOP_IDS = frozenset(range(2, VOCAB_SIZE, 16))
SAMPLINGS = [None, SamplingConfig(), SamplingConfig(temperature=0.7, top_k=30, top_p=0.9)]
PACKED = ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gpt2"]
ODD = {"hidden_size": 40, "intermediate_size": 104}
"""Rows of these widths end within a vector."""
PAGE_BYTES = PAGE * 4 * (2 * 2 * 16 + 32)
"""Of the tiny Llama: two layers' keys and values, and the hidden state."""
extended = pytest.mark.extended


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda family="llama", **changes: save_tiny_model(tmp_path_factory.mktemp(family), family, **changes))


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def make_generator(folder, batch_size=64, precision="float32", threads=1, stop_strings=(), lora=None):
    generation = GenerationConfig(batch_size=batch_size, stop_strings=stop_strings)
    policy = PolicyConfig(
        model_name="tiny", precision=precision, deterministic=True, generation=generation, lora=lora or {}
    )
    generator = TransformersGenerator(folder, policy, threads=threads, serves_episodes=True)
    if lora:
        generator.load_weights(random_weights(generator, folder, 0))
    return generator


def random_weights(generator, folder, seed):
    model = getattr(generator._runner, "_model", None) or AutoModelForCausalLM.from_pretrained(folder)
    shapes = {name: each.shape for name, each in model.named_parameters()}
    shapes = {name: shape for name, shape in shapes.items() if ".lora_" in name} or shapes
    stream = torch.Generator().manual_seed(seed)
    return [(name, 0.3 * torch.randn(shape, generator=stream)) for name, shape in shapes.items()]


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)


def turn(prompt, seed=0, limit=6, sampling=SAMPLINGS[1], stop_ids=(), stop_strings=()):
    return TurnRequest(prompt, seed, limit, sampling, stop_ids, stop_strings)


def serve(generator, *requests):
    for name, request in enumerate(requests):
        generator.add_request(name, request)
    replies = {}
    while len(replies) < len(requests):
        replies |= generator.step()
    return [replies[name] for name in range(len(requests))]


def alone(generator, request):
    """With an empty cache."""
    generator._versions.clear()
    return serve(generator, request)[0]


def conversations(generator, seed, count):
    """Each with three turns and their replies when decoded alone. They share prefixes of all kinds of lengths."""
    stream, system, result = random.Random(seed), tokens(150, seed), []
    for _ in range(count):
        prompt, turns = system[: stream.choice([1, 40, PAGE - 1, PAGE, 150])] + tokens(stream.choice([0, 0, 9])), []
        for _ in range(3):
            request = turn(prompt, stream.randrange(2), stream.randint(1, 5), stream.choice(SAMPLINGS), STOP_IDS)
            turns.append((request, alone(generator, request)))
            prompt = prompt + turns[-1][1].ids + tokens(stream.choice([0, 3, 30]), stream.randrange(2))
        result.append(turns)
    return result


def check_schedule(generator, expected, seed):
    """Turns arrive at random, and some are aborted and sent again."""
    stream, done, running = random.Random(seed), [0] * len(expected), set()
    while unfinished := [name for name, turns in enumerate(expected) if done[name] < len(turns)]:
        for name in stream.sample(unfinished, len(unfinished)):
            if name not in running and stream.random() < 0.6:
                generator.add_request(name, expected[name][done[name]][0])
                running.add(name)
            elif name in running and stream.random() < 0.04:
                generator.abort_request(name)
                running.remove(name)
        for name, reply in generator.step().items():
            assert reply == expected[name][done[name]][1]
            running.remove(name)
            done[name] += 1


def check_invariance(monkeypatch, folder, count=5, seed=0, **settings):
    generator = make_generator(folder, **settings)
    assert generator.describe()["batch_invariant"] == "True"
    expected = conversations(generator, seed, count)
    check_schedule(generator, expected, seed)
    monkeypatch.setattr(backend, "CACHE_BYTES", 6 * PAGE_BYTES)
    monkeypatch.setattr(continuous, "PREFILL_TOKENS", 37)
    check_schedule(make_generator(folder, batch_size=3, **settings), expected, seed + 1)
    return generator


def assert_agrees_with_transformers(folder, request, reply):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([[*request.prompt_ids, *reply.ids[:-1]]])).logits[0, -len(reply.ids) :]
    expected = logits.log_softmax(-1)[range(len(reply.ids)), reply.ids]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "precision", "threads", "lora"),
    [
        ("llama", "float32", 2, None),
        ("qwen3", "bfloat16", 1, None),
        ("llama", "float32", 1, LORA),
        ("qwen3_moe", "float32", 1, None),
    ],
)
def test_a_reply_depends_on_neither_the_schedule_nor_the_cache(tiny, monkeypatch, family, precision, threads, lora):
    folder = tiny(family, **ODD)
    assert check_invariance(monkeypatch, folder, precision=precision, threads=threads, lora=lora)._can_batch


@extended
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "lora"), [*((each, None) for each in PACKED), ("qwen2", LORA), ("gpt2", LORA)])
def test_every_packed_family_is_invariant(tiny, monkeypatch, family, lora, precision, threads):
    folder = tiny(family, **ODD)
    assert check_invariance(monkeypatch, folder, 8, 1, precision=precision, threads=threads, lora=lora)._can_batch


@extended
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests have run without it")
def test_replies_are_invariant_without_avx512():
    limits = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "neither_the_schedule or kernels"]
    result = subprocess.run(command, env=os.environ | limits, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_give_a_row_the_same_bits_anywhere_in_a_large_batch(dtype):
    stream, mode, functions = torch.Generator().manual_seed(0), BatchInvariant(), torch.nn.functional
    rows, weight = (torch.randn(count, 333, generator=stream).to(dtype) for count in (301, 75))
    torch.set_num_threads(3)

    def compute(x):
        with mode:
            pointwise = [functions.silu(x), functions.gelu(x, approximate="tanh"), x.sigmoid(), x.pow(3), x.cos()]
            summed = [functions.linear(x, weight), x.view(-1, 9, 37).sum(1), x.mean(-1, keepdim=True)]
            return torch.cat([*pointwise, *summed, x.clone().addcmul_(x, x)], 1)

    assert torch.equal(compute(rows), torch.cat([compute(part) for part in rows.split([1, 2, 7, 33, 258])]))
    assert not mode._unknown


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_reversed", [lambda row, rows: rows > 32, lambda row, rows: row >= 12])
def test_block_sizes_that_sum_in_another_order_are_not_used(dtype, is_reversed):
    def product(rows, weight, bias):
        terms = rows.float()[:, None] * weight.float()
        terms = torch.stack([each.flip(1) if is_reversed(i, len(rows)) else each for i, each in enumerate(terms)])
        return sum(terms.unbind(2)).to(dtype)

    products, stream = BlockProducts(), torch.Generator().manual_seed(0)
    rows, weight = (torch.randn(count, 24, generator=stream).to(dtype) for count in (70, 9))
    expected = torch.cat([product(row[None], weight, None) for row in rows])
    assert torch.equal(products(product, rows, weight), expected)
    assert max(*products._sizes.values()) == (32 if is_reversed(0, 64) else 1)


@pytest.mark.parametrize(
    "family",
    [each if each in ("llama", "gpt2", "gemma2", "mamba") else pytest.param(each, marks=extended) for each in FAMILIES],
)
def test_replies_are_those_of_generate_with_the_logprobs_of_transformers(tiny, family):
    generator, prompt = make_generator(tiny(family)), tokens(PAGE - 3)
    requests = [turn(prompt, seed, 8, stop_ids=STOP_IDS) for seed in range(3)]
    replies = serve(generator, *requests)
    (expected,) = generator.generate([Request(prompt, range(3), 8)], SamplingConfig(), STOP_IDS)
    assert [(each.ids, each.finish_reason) for each in replies] == [(each.ids, each.finish_reason) for each in expected]
    assert [each.computed_tokens for each in replies] == [len(prompt)] + 2 * [0 if family in PACKED else len(prompt)]
    assert alone(generator, requests[2]) == replies[2]
    assert_agrees_with_transformers(tiny(family), requests[1], replies[1])


def test_a_model_that_calls_an_unknown_function_is_decoded_one_request_at_a_time(tiny, monkeypatch, caplog):
    folder = tiny(hidden_act="leaky_relu")
    assert not check_invariance(monkeypatch, folder, count=2)._can_batch
    assert "leaky_relu" in caplog.text


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_long_request_does_not_change_the_rotary_frequencies_of_others(tmp_path, rope):
    folder = save_tiny_model(tmp_path, max_position_embeddings=32, rope_scaling=dict(rope))
    requests = [turn(tokens(length), limit=4) for length in (90, 10, 50, 28, 30, 10)]
    generator = make_generator(folder)
    replies = serve(generator, *requests)
    assert replies[-1].computed_tokens == 0
    assert replies == [alone(generator, request) for request in reversed(requests)][::-1]
    assert_agrees_with_transformers(folder, requests[1], replies[1])
    assert_agrees_with_transformers(folder, requests[2], serve(generator, replace(requests[2], max_new_tokens=1))[0])


def count_rows(generator, monkeypatch):
    """The number of tokens in each forward pass from now on."""
    assert generator._can_batch
    forward, sizes = generator._runner.hidden_states, []
    monkeypatch.setattr(
        generator._runner, "hidden_states", lambda ids, *rest: sizes.append(len(ids)) or forward(ids, *rest)
    )
    return sizes


def test_each_token_of_a_conversation_is_computed_once(tiny, monkeypatch):
    generator, history = make_generator(tiny()), []
    sizes = count_rows(generator, monkeypatch)
    for index in range(8):
        history += tokens(25, index)
        (reply,) = serve(generator, turn(list(history)))
        assert reply.computed_tokens == 25 + (index > 0), "a reply's last token is computed with the next prompt"
        history += reply.ids
    assert sum(sizes) == len(history) - 1 and len(sizes) == 8 * 6


@pytest.mark.parametrize("together", [True, False])
def test_a_shared_prefix_is_computed_once(tiny, monkeypatch, together):
    generator, system = make_generator(tiny()), tokens(600)
    prompts = [[*system, 10 + group, *tokens(69, group)] for group in range(3) for _ in range(4)] + [system[:100]]
    requests, sizes = [turn(each, seed) for seed, each in enumerate(prompts)], count_rows(generator, monkeypatch)
    replies = serve(generator, *requests) if together else [serve(generator, each)[0] for each in requests]
    assert [each.computed_tokens for each in replies] == [670, 0, 0, 0, 70, 0, 0, 0, 70, 0, 0, 0, 0]
    assert sum(sizes) == 600 + 3 * 70 + 5 * len(requests)


def test_a_thousand_requests_wait_their_turn_in_bounded_memory(tiny, monkeypatch):
    monkeypatch.setattr(backend, "CACHE_BYTES", 100 * PAGE_BYTES)
    generator = make_generator(tiny())
    sizes = count_rows(generator, monkeypatch)
    requests = [turn([3 + i % 200, 3 + i // 200], i, limit=2) for i in range(1024)]
    replies = serve(generator, *requests)
    assert set(sizes[1::2]) == {64} and len(sizes) == 2 * 1024 // 64
    assert sum(each.nbytes for each in generator._cache.pool._tensors.values()) == 100 * PAGE_BYTES
    assert replies[-1] == alone(generator, requests[-1])


def test_the_least_recently_used_pages_are_evicted_from_the_end(tiny, monkeypatch):
    monkeypatch.setattr(backend, "CACHE_BYTES", 5 * PAGE_BYTES)
    generator, (a, b, c) = make_generator(tiny()), ([first, *tokens(2 * PAGE - 1)] for first in (3, 4, 5))
    computed = [serve(generator, turn(prompt, limit=1))[0].computed_tokens for prompt in (a, b, a, c, a, b)]
    assert computed == [2 * PAGE, 2 * PAGE, 0, 2 * PAGE, 0, PAGE]


def test_a_request_stops_at_its_own_strings_and_at_the_recipes(tiny):
    (free,) = serve(make_generator(tiny()), turn(tokens(5), limit=40))
    pieces = [tiny_tokenizer().decode([token]) for token in free.ids]
    firsts = [i for i, text in enumerate(pieces) if text.isascii() and text not in "".join(pieces[:i])]
    early, late = firsts[1], firsts[3]
    requests = [turn(tokens(5), limit=40, stop_strings=strings) for strings in ((pieces[early],), ())]
    replies = serve(make_generator(tiny(), stop_strings=(pieces[late],)), *requests)
    assert [(each.ids, each.finish_reason) for each in replies] == [(free.ids[: i + 1], "stop") for i in (early, late)]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bad_requests_and_damaged_weights_are_refused(tiny, family):
    generator = make_generator(tiny(family))
    with pytest.raises(ValueError, match="needs a prompt"):
        generator.add_request(0, turn([]))
    weights = random_weights(generator, tiny(family), 1)
    generator.load_weights(weights)
    expected = serve(generator, turn(tokens(9)))
    generator.load_weights((name, each * torch.nan) for name, each in weights)
    with pytest.raises(RunFailed, match="not finite"):
        serve(generator, turn(tokens(70)))
    generator.abort_request(0)
    assert generator.step() == {}
    generator.load_weights(weights)
    assert serve(generator, turn(tokens(9))) == expected, "pages that held NaN are used again"


KINDS = [("llama", "float32", None), ("llama", "bfloat16", None), ("llama", "float32", LORA), ("gpt2", "float32", None)]


@pytest.mark.parametrize(("family", "precision", "lora"), KINDS)
def test_kept_weights_come_back_with_their_own_cache(tiny, family, precision, lora):
    generator, request = make_generator(tiny(family), precision=precision, lora=lora), turn(tokens(70), limit=3)

    def results():
        (reply,) = serve(generator, request)
        return reply.computed_tokens, reply, generator.generate([Request(tokens(5), [0], 2)], None, ())

    expected = {}
    for name in range(3):
        generator.load_weights(random_weights(generator, tiny(family), name))
        computed, *expected[name] = results()
        assert computed == 70 and all(expected[name][0] != expected[other][0] for other in range(name))
        generator.keep_weights(name)
        generator.keep_weights(name)
    generator.keep_weights(9)
    generator.drop_weights(2)
    for name, version in [(0, 0), (9, 2), (1, 1), (0, 0)]:
        generator.use_weights(name)
        assert results() == (0, *expected[version])
    generator.drop_weights(0)
    assert results() == (0, *expected[0])
    generator.load_weights(random_weights(generator, tiny(family), 2))
    assert results() == (70, *expected[2])
    generator.use_weights(1)
    generator.keep_weights(9)
    assert results() == (0, *expected[1])
    assert len(generator._cache._unused) == 2, "only one version's pages are left"


@pytest.mark.parametrize("lora", [None, LORA])
def test_only_kept_weights_take_more_memory(tiny, lora):
    generator = make_generator(tiny(), precision="bfloat16", lora=lora)
    weights = random_weights(generator, tiny(), 1)

    def addresses():
        return [{each.data_ptr() for each in part} for part in generator._runner.weights()]

    trained, frozen = addresses()
    generator.load_weights(weights)
    generator.keep_weights(0)
    assert addresses() == [trained, frozen]
    storage = weakref.ref(generator._runner.weights()[0][0].untyped_storage())
    generator.load_weights(weights)
    second = addresses()
    assert not second[0] & trained and second[1] == frozen
    generator.load_weights(weights)
    assert addresses() == second and storage()
    generator.drop_weights(0)
    assert storage() is None


def test_sleep_frees_the_cache(tiny):
    generator, request = make_generator(tiny()), turn(tokens(70))
    generator.load_weights(weights := random_weights(generator, tiny(), 1))
    (before,) = serve(generator, request)
    pages = weakref.ref(generator._cache.pool["hidden"])
    generator.sleep()
    assert pages() is None
    generator.wake(with_cache=True)
    generator.load_weights(weights)
    (after,) = serve(generator, request)
    assert after == before and after.computed_tokens == 70


@pytest.mark.parametrize(("family", "invariant"), [("qwen3", "False"), ("granite", "True")])
def test_on_a_gpu_every_tensor_is_on_the_device(tiny, family, invariant):
    folder = tiny(family)
    with fake_gpu():
        generator = make_generator(folder, precision="bfloat16")
        replies = serve(generator, turn(tokens(70), limit=2), turn(tokens(70), limit=1))
        assert [len(each.ids) for each in replies] == [2, 1]
        assert generator.describe()["batch_invariant"] == invariant
