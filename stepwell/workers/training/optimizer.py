"""What an AdamW step is in every backend."""

import math
from typing import Any

import torch

from stepwell.configs.policy import OptimizerConfig
from stepwell.errors import RunFailed

MOMENTS = ("exp_avg", "exp_avg_sq")


def clip_factor(norm: Any, max_grad_norm: float | None) -> Any:
    """The factor of `clip_grad_norm_` for this norm, a float or a tensor. None if the gradient needs no clipping."""
    if not math.isfinite(norm):
        raise RunFailed(f"The gradient is not finite: its norm is {float(norm)}.")
    return max_grad_norm / (norm + 1e-6) if max_grad_norm is not None and norm > max_grad_norm else None


def set_hyperparameters(adamw: torch.optim.AdamW, config: OptimizerConfig) -> None:
    for group in adamw.param_groups:
        group.update(lr=config.lr, betas=config.betas, eps=config.eps, weight_decay=config.weight_decay)
