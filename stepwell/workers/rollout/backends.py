"""The generation engines, by `policy.generation.backend`. vLLM is imported only if it is asked for."""

from pathlib import Path

from stepwell.configs.policy import PolicyConfig
from stepwell.workers.rollout.protocol import GeneratorBackend
from stepwell.workers.rollout.transformers.backend import TransformersGenerator


def build_generator(
    folder: Path,
    policy: PolicyConfig,
    *,
    threads: int,
    can_sleep: bool,
    serves_episodes: bool = False,
    awaits_weights: bool = False,
) -> GeneratorBackend:
    """One that `awaits_weights` is sent a version before it is used, and so need not read the model's own."""
    if policy.generation.backend == "vllm":
        from stepwell.workers.rollout.vllm.backend import VllmGenerator

        return VllmGenerator(folder, policy, threads=threads, can_sleep=can_sleep, serves_episodes=serves_episodes)
    return TransformersGenerator(
        folder, policy, threads=threads, serves_episodes=serves_episodes, awaits_weights=awaits_weights
    )
