"""A trainer and a generator that compute from the same shared memory."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepwell.configs.policy import PolicyConfig, SamplingConfig
from stepwell.errors import DataLost
from stepwell.records.ranks import Ranks
from stepwell.workers.rollout.protocol import Request
from stepwell.workers.rollout.transformers import backend
from stepwell.workers.training.sender import WeightSender
from tests.tiny import save_tiny_model
from tests.workers.training.support import LORA, make_trainer, train_steps, weights_of

REQUESTS = [Request([1, 9, 0, 2, 77, 31, 200], range(6), 6), Request([1], [10, 11, 12], 4)]


def make_generator(folder, settings, **options):
    policy = PolicyConfig(model_name="tiny", deterministic=True, **{"precision": "float32"} | settings)
    return backend.TransformersGenerator(folder, policy, threads=1, **options)


def replies(generator):
    return generator.generate(REQUESTS, SamplingConfig(), ())


class Pair:
    def __init__(self, folder, settings=None, *, moves=True, **options):
        self.trainer, self._moves = make_trainer(folder, **settings or {}), moves
        self.sender = WeightSender(Ranks(), self.trainer.device, self.trainer.compute_dtype)
        self.generator = make_generator(folder, settings or {}, awaits_weights=True, **options)
        self.generator.open_routes([self.share(0)])
        self.generator.receive_weights("0")

    def share(self, version):
        movable = self.trainer.model.named_parameters() if self._moves else ()
        return self.sender.share(str(version), self.trainer.shards(), movable)

    @torch.inference_mode(False)
    def train(self, step):
        self.sender.revoke()
        train_steps(self.trainer, [step])

    def sync(self, version):
        self.share(version)
        self.generator.receive_weights(str(version))


def are_in(segment, tensors):
    start = segment.memory.data_ptr()
    return {start <= tensor.data_ptr() < start + len(segment.memory) for tensor in tensors}


@pytest.mark.parametrize(
    ("family", "settings", "moves", "borrows"),
    [
        ("llama", {}, True, True),
        ("qwen2", {}, True, True),
        ("qwen3", {"precision": "bfloat16"}, False, True),
        ("llama", {"lora": LORA}, True, False),
        ("gpt2", {}, True, False),
    ],
)
def test_weights_in_shared_memory_train_and_sample_as_copies_do(tmp_path, family, settings, moves, borrows):
    folder = save_tiny_model(tmp_path, family)
    pair, trainer, copying = Pair(folder, settings), make_trainer(folder, **settings), make_generator(folder, settings)
    seen = []
    for step in range(2):
        pair.train(step)
        pair.sync(step + 1)
        train_steps(trainer, [step])
        torch.testing.assert_close(dict(weights_of(pair.trainer)), dict(weights_of(trainer)), atol=0, rtol=0)
        copying.load_weights((name, weight.to(trainer.compute_dtype)) for name, weight in weights_of(trainer))
        seen.append(replies(pair.generator))
        assert seen[-1] == replies(copying)
    assert seen[0] != seen[1]
    assert are_in(pair.sender._segment, (each for each in pair.trainer.model.parameters() if each.requires_grad)) == {
        moves
    }
    assert are_in(pair.generator._receiver._segment, pair.generator._runner.trained()) == {borrows}


def test_nothing_is_sampled_from_weights_that_the_trainer_has_begun_to_change(tiny_model):
    pair = Pair(tiny_model)
    before, decode = replies(pair.generator), backend.decode
    with (
        mock.patch.object(backend, "decode", lambda *arguments: pair.train(0) or decode(*arguments)),
        pytest.raises(DataLost, match="changed the weights"),
    ):
        replies(pair.generator)
    assert pair.generator.has_lost_weights()
    pair.share(1)
    with pytest.raises(DataLost, match="changed the weights"):
        replies(pair.generator)
    pair.sync(1)
    assert replies(pair.generator) != before


def test_weights_by_another_route_leave_the_trainers_alone(tiny_model):
    pair = Pair(tiny_model)
    first, expected = [(name, weight.clone()) for name, weight in weights_of(pair.trainer)], replies(pair.generator)
    pair.train(0)
    pair.sync(1)
    pair.generator.load_weights(first)
    pair.train(1)
    assert not pair.generator.has_lost_weights() and replies(pair.generator) == expected


@pytest.mark.parametrize("options", [{"moves": False}, {"serves_episodes": True}], ids=["async", "episodes"])
def test_a_generator_that_samples_during_an_update_has_the_version_that_it_was_sent(tiny_model, options):
    pair = Pair(tiny_model, **options)
    before = replies(pair.generator)
    pair.train(0)
    assert replies(pair.generator) == before
    pair.sync(1)
    assert replies(pair.generator) != before


def test_a_generator_that_awaits_a_version_reads_no_weights_unless_they_decide_the_model_s_shape(tmp_path):
    folder = save_tiny_model(tmp_path, tied=True)
    with mock.patch.object(backend, "load_model", side_effect=AssertionError):
        awaiting = Pair(folder).generator
    assert replies(awaiting) == replies(make_generator(folder, {}))
    file = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(stored | {"lm_head.weight": -stored["model.embed_tokens.weight"]}, file, {"format": "pt"})
    assert replies(Pair(folder).generator) == replies(make_generator(folder, {}))
