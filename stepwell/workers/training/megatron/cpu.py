"""Running Megatron without a GPU.

Megatron's own modules get a proxy for `torch` on which CUDA means the CPU. The real one stays as it is: with
its factories patched, transformers loads wrong rotary frequencies.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import router, token_dispatcher
from torch import Tensor, nn


class _Proxy:
    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _no_op(*args: Any, **kwargs: Any) -> None:
    pass


class _Stream:
    """A stream and its events. Work on the CPU is done when its call returns."""

    wait_stream = synchronize = _no_op

    def record_event(self) -> "_Stream":
        return self


def adapt_megatron() -> None:
    """Patches the Megatron modules that are imported so far, private parts too: it has no CPU mode. Idempotent."""
    cuda = _Proxy(
        torch.cuda,
        current_device=lambda: "cpu",
        current_stream=_Stream,
        Stream=_Stream,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
        synchronize=_no_op,
        manual_seed=_no_op,
        get_rng_state=_no_op,
        set_rng_state=_no_op,
    )
    factories = {name: partial(_on_cpu, getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")}
    distributed = _Proxy(dist, all_gather=_all_gather, new_group=_new_group, destroy_process_group=_no_op)
    proxy = _Proxy(torch, cuda=cuda, distributed=distributed, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = proxy
    # Without dropout or initialisation, nothing draws random numbers.
    random._get_cuda_rng_state = random._set_cuda_rng_state = _no_op
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    # This decides only on a first exchange of tied embeddings, through `.cuda()`. Both copies are loaded anyway.
    LanguageModule._is_in_embd_group = lambda self: False
    # Compiling it would take seconds, and a C++ compiler.
    compiled = router.TopKRouter._apply_expert_bias
    router.TopKRouter._apply_expert_bias = getattr(compiled, "_torchdynamo_orig_callable", compiled)


def adapt_parameters(model: nn.Module) -> None:
    """The distributed optimizer tells float32 from bfloat16 by the names of CUDA's tensor types."""
    for parameter in model.parameters():
        vars(parameter)["type"] = partial(str, parameter.type().replace("torch.", "torch.cuda."))


def _on_cpu(factory: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("device") == "cuda":
        kwargs["device"] = "cpu"
    return factory(*args, **kwargs)


def _new_group(ranks: list[int], timeout: timedelta | None, **unused: Any) -> Any:
    """Megatron asks for dozens over the same few sets of ranks, and each gloo group keeps a thread polling."""
    return _shared_group(tuple(ranks), timeout, dist.group.WORLD)


@cache
def _shared_group(ranks: tuple[int, ...], timeout: timedelta | None, world: dist.ProcessGroup) -> Any:
    return dist.new_group(list(ranks), timeout)


def _all_gather(parts: list[Tensor], own: Tensor, group: dist.ProcessGroup) -> None:
    """gloo's all-gather takes equal parts only, and an expert's tensor-parallel ranks bring different token counts."""
    parts[group.rank()].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _to_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and isinstance(value, Tensor) else value
