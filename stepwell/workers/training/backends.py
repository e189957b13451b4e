"""The training engines, by `policy.backend`. Megatron is imported only if it is asked for."""

from collections.abc import Callable
from functools import partial

from stepwell.configs.policy import PolicyConfig
from stepwell.workers.training.protocol import TrainerBackend
from stepwell.workers.training.torch.backend import TorchTrainer


def trainer_class(policy: PolicyConfig, *, fast_paths: bool = True) -> Callable[..., TrainerBackend]:
    if policy.backend == "megatron":
        from stepwell.workers.training.megatron.backend import MegatronTrainer

        return MegatronTrainer
    # A user's worker may patch the model, ask autograd for gradients or hook the optimizer, as on any torch module.
    return partial(TorchTrainer, fast_paths=fast_paths and not policy.worker_extension_cls)
