"""Megatron's distributed optimizer, around torch's AdamW."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor, nn

from stepwell.configs.policy import OptimizerConfig
from stepwell.workers.training.megatron.model import Stage
from stepwell.workers.training.megatron.weights import FlatShard
from stepwell.workers.training.optimizer import MOMENTS, clip_factor, set_hyperparameters


def wrap_in_ddp(model: Stage) -> DistributedDataParallel:
    """Gives each parameter a float32 `main_grad`, which the schedule sums over the replicas when it ends."""
    # Given a count of tokens, Megatron would divide by it.
    model.config.finalize_model_grads_func = lambda chunks, tokens, **rest: finalize_model_grads(chunks, **rest)
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    return DistributedDataParallel(model.config, config, model)


def build_optimizer(model: DistributedDataParallel) -> Any:
    """A chain of distributed optimizers, as experts have their own. Hyperparameters are set anew for every call."""
    config = MegatronOptimizerConfig(
        lr=0.0, bf16=model.config.bf16, params_dtype=model.config.params_dtype, use_distributed_optimizer=True
    )
    chain = get_megatron_optimizer(config, [model])
    for each in _sub_optimizers(chain):
        # Megatron picks one of three Adams by what is installed, and each keeps its state in another form.
        each.optimizer = torch.optim.AdamW([{"params": group["params"]} for group in each.param_groups], fused=True)
        for master in each.get_parameters():
            moments = {key: torch.zeros_like(master) for key in MOMENTS}
            each.optimizer.state[master] = moments | {"step": master.new_zeros(())}
    return chain


@torch.no_grad()
def apply_gradients(chain: Any, config: OptimizerConfig, max_grad_norm: float | None) -> float:
    """The chain's own `step` would apply a gradient that is not finite."""
    chain.prepare_grads()
    norm = float(chain.get_grad_norm())
    factor = clip_factor(norm, max_grad_norm)
    for each in _sub_optimizers(chain):
        if factor is not None:
            for master in each.get_parameters():
                master.grad.mul_(factor)
        set_hyperparameters(each.optimizer, config)
    chain.step_with_ready_grads()
    return norm


def local_state(chain: Any, key: str) -> dict[nn.Parameter, FlatShard]:
    """This rank's share of the master weights (`param`), or of a moment."""
    return {parameter: FlatShard(start, state[key]) for parameter, start, state in _states(chain)}


def step_counts(chain: Any) -> list[Tensor]:
    """Adam adds one to each of these, so they must stay separate tensors."""
    return [state["step"] for _, _, state in _states(chain)]


def _states(chain: Any) -> Iterator[tuple[nn.Parameter, int, dict[str, Tensor]]]:
    """Each parameter's offset and state, by private methods: Megatron's public ones don't name the parameter."""
    for each in _sub_optimizers(chain):
        for parameter in each.model_param_gbuf_map:
            start = each._get_model_param_range_map(parameter)["param"].start
            yield parameter, start, each._get_main_param_and_optimizer_states(parameter)


def _sub_optimizers(chain: Any) -> list[Any]:
    return [each for each in chain.chained_optimizers if not each.is_stub_optimizer]
