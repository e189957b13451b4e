from copy import deepcopy

import pytest
import torch
from torch import nn

from stepwell.workers.models import linear
from stepwell.workers.models.linear import use_onednn


@pytest.fixture(autouse=True)
def as_with_avx512(monkeypatch):
    monkeypatch.setattr(linear, "_HAS_AVX512", True)


@pytest.mark.parametrize("shape", [(24,), (1, 24), (0, 24), (7, 24), (2, 5, 24)])
@pytest.mark.parametrize(("outputs", "bias"), [(1, False), (40, True)])
def test_rerouted_layers_give_the_same_output_and_gradients(shape, outputs, bias):
    torch.manual_seed(0)
    plain = nn.Linear(24, outputs, bias)
    rerouted = deepcopy(plain)
    use_onednn(rerouted)
    wide = torch.randn(*shape[:-1], 48, requires_grad=True)

    def run(layer):
        output = layer(wide[..., ::2])
        with torch.no_grad():
            frozen = layer(wide[..., ::2])
        return output, frozen, torch.autograd.grad(output.sum(), [wide, *layer.parameters()])

    torch.testing.assert_close(run(rerouted), run(plain))


def test_a_frozen_layer_makes_no_product_for_its_weight(monkeypatch):
    layer = nn.Linear(24, 40).requires_grad_(False)
    use_onednn(layer)
    output = layer(torch.randn(7, 24, requires_grad=True))
    shapes, product = [], linear._product
    monkeypatch.setattr(linear, "_product", lambda left, right: shapes.append(left.shape) or product(left, right))
    output.sum().backward()
    assert shapes == [(7, 40)]
