import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from stepwell.algorithms.sampling import sample, token_logprobs
from stepwell.configs.policy import SamplingConfig

SETTINGS = [
    SamplingConfig(),
    SamplingConfig(temperature=0.5),
    SamplingConfig(top_k=1),
    SamplingConfig(top_k=500),
    SamplingConfig(top_p=0.01),
    SamplingConfig(temperature=1.5, top_p=0.8),
    SamplingConfig(temperature=0.7, top_k=6, top_p=0.9),
]
LOGITS = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))


def expected_probabilities(sampling):
    logits = TopKLogitsWarper(sampling.top_k or 20)(None, LOGITS / sampling.temperature)
    return TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)[0]


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_tokens_are_drawn_with_the_probabilities_that_both_sides_report(sampling):
    draws = 5000
    logits = LOGITS.expand(draws, -1)
    tokens, logprobs = sample(logits, torch.arange(draws, dtype=torch.float64) / draws, sampling)
    expected = expected_probabilities(sampling)
    torch.testing.assert_close(tokens.bincount(minlength=20) / draws, expected, atol=1.1 / draws, rtol=0)
    torch.testing.assert_close(logprobs, expected[tokens].log())
    trainer = token_logprobs(logits, tokens, sampling)
    torch.testing.assert_close(trainer.truncated, logprobs)
    torch.testing.assert_close(trainer.full, (LOGITS[0] / sampling.temperature).log_softmax(-1)[tokens])


@pytest.mark.parametrize("vocabulary", [1024, 1001])
@pytest.mark.parametrize("top_k", [None, 3])
def test_a_large_vocabulary_gives_the_tokens_of_one_running_sum(vocabulary, top_k):
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(300, vocabulary, generator=random)
    uniforms = torch.rand(300, dtype=torch.float64, generator=random)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    tokens, logprobs = sample(logits, uniforms, SamplingConfig(top_k=top_k))
    expected = TopKLogitsWarper(top_k or vocabulary)(None, logits).double().softmax(-1)
    cdf = expected.cumsum(-1)
    assert tokens.tolist() == (cdf <= uniforms[:, None] * cdf[:, -1:]).sum(-1).tolist()
    torch.testing.assert_close(logprobs, expected[range(300), tokens].log().float())


def test_the_extreme_uniforms_never_draw_a_removed_token():
    logits = torch.tensor([[0.0, 5.0, 4.0, 0.0]] * 2)
    tokens, _ = sample(logits, torch.tensor([0, 1 - 2**-53], dtype=torch.float64), SamplingConfig(top_k=2))
    assert tokens.tolist() == [1, 2]


def test_a_very_unlikely_token_can_still_be_drawn():
    logits = torch.tensor([[0.0, -20.0]])
    tokens, _ = sample(logits, torch.tensor([1 - 1e-10], dtype=torch.float64), SamplingConfig())
    assert tokens.tolist() == [1]


def test_the_trainer_keeps_a_sampled_token_that_fell_past_the_cut():
    logits = torch.tensor([[3.0, 2.0, 1.0, 0.0]], requires_grad=True)
    logprob = token_logprobs(logits, torch.tensor([3]), SamplingConfig(top_k=2)).truncated
    torch.testing.assert_close(logprob[0], logits[0, [0, 1, 3]].log_softmax(-1)[2])
    logprob.backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[0, 2] == 0
