"""The training engines, by `policy.backend`. Megatron is imported only if it is asked for."""

from collections.abc import Callable

from stepwell.configs.policy import PolicyConfig
from stepwell.workers.training.protocol import TrainerBackend
from stepwell.workers.training.torch.backend import TorchTrainer


def trainer_class(policy: PolicyConfig) -> Callable[..., TrainerBackend]:
    if policy.backend == "megatron":
        from stepwell.workers.training.megatron.backend import MegatronTrainer

        return MegatronTrainer
    return TorchTrainer
