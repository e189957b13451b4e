"""The learning rate of each step."""

import math

from stepwell.configs.policy import SchedulerConfig


def learning_rate(peak: float, config: SchedulerConfig, step: int, last_step: int) -> float:
    """The step after the warm-up has the whole rate, and the one after the decay's last has `min_lr`."""
    done, warmup = step - 1, config.warmup_steps
    if done < warmup:
        start = 1 / (warmup + 1) if config.warmup_start_factor is None else config.warmup_start_factor
        return peak * (start + (1 - start) * done / warmup)
    if config.name == "constant":
        return peak
    progress = min(1.0, (done - warmup) / max(1, (config.decay_steps or last_step) - warmup))
    left = 1 - progress if config.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr + (peak - config.min_lr) * left
