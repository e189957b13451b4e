import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepwell.configs.policy import PolicyConfig
from stepwell.workers.models.compute import configure

KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.mark.parametrize("has_cuda", [True, False])
def test_cudnn_attention_is_off_on_cuda_and_the_other_kernels_stay(monkeypatch, has_cuda):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    policy = PolicyConfig(model_name="tiny", deterministic=torch.are_deterministic_algorithms_enabled())
    with sdpa_kernel(KERNELS):  # which puts the switches back
        configure(policy, torch.get_num_threads())
        assert torch.backends.cuda.cudnn_sdp_enabled() != has_cuda
        assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()
