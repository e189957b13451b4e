"""Looks for a few overrides with which a recipe fits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from stepwell.configs.automatic import BATCH_SIZE, CHECKPOINTING, OFFLOAD, REPLICAS
from stepwell.configs.policy import ParallelConfig
from stepwell.configs.recipe import Recipe
from stepwell.workers.memory.shape import ModelShape

LORA, LENGTH = "policy.lora.enabled", "policy.max_total_sequence_length"

Changes = dict[str, Any]
Excess = Callable[[Changes], float]
"""By how many bytes the changed recipe misses. Infinite if it is not valid."""


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """A copy with other values under those dotted keys. Raises `ValueError` if they contradict the rest."""
    settings = recipe.model_dump(exclude_unset=True)
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = settings
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = value
    return Recipe.model_validate(settings)


def caveat_of(advice: Sequence[str]) -> str | None:
    """Overrides other than these change only the speed, and rounding."""
    if keys := [key for key in (LORA, LENGTH) if any(each.startswith(f"{key}=") for each in advice)]:
        return f"Changing {' and '.join(keys)} changes what is learnt. More GPU memory would avoid it."
    return None


def search(recipe: Recipe, shape: ModelShape, teachers: Sequence[ModelShape], gpus: int, aims: list[Excess]) -> Changes:
    """Tries the settings that cost least first, and for those the roomiest aim first. Empty if nothing helps."""
    cheap = list(_cheap_remedies(recipe, shape, teachers, gpus))
    slow = [[{"policy.cpu_offload": True}]] * shape.can_shard
    lora, shorter = [[{LORA: True}]], [list(_shorter_sequences(recipe))]
    for remedies in (cheap, cheap + slow, lora + cheap, cheap + slow + shorter, lora + cheap + slow + shorter):
        for excess in aims:
            if found := _descend(remedies, excess):
                return {key: value for remedy in found for key, value in remedy.items()}
    return {}


def _descend(remedies: list[list[Changes]], excess: Excess) -> list[Changes]:
    """Takes of each remedy the mildest option that helps most, and then drops or softens what is not needed."""
    taken: list[Changes] = [{} for _ in remedies]

    def excess_with(index: int, option: Changes) -> float:
        options = (*taken[:index], option, *taken[index + 1 :])
        return excess({key: value for each in options for key, value in each.items()})

    # A second pass, because one remedy can make room for another, as fewer weights do for vLLM's share.
    for index in [*range(len(remedies))] * 2:
        taken[index] = min([{}, *remedies[index]], key=lambda option: excess_with(index, option))
        if excess_with(index, taken[index]) == 0:
            for last in reversed(range(len(remedies))):
                taken[last] = next(option for option in [{}, *remedies[last]] if excess_with(last, option) == 0)
            return list(filter(None, taken))
    return []


def _cheap_remedies(
    recipe: Recipe, shape: ModelShape, teachers: Sequence[ModelShape], gpus: int
) -> Iterator[list[Changes]]:
    """Each remedy's options, from the mildest on."""
    policy, generation = recipe.policy, recipe.policy.generation
    yield [{OFFLOAD: True}] * (generation.colocated.offload is False)
    yield [{CHECKPOINTING: True}] * (policy.activation_checkpointing is False and shape.has_marked_layers)
    if recipe.distillation:
        yield list(_layouts(recipe, "distillation.parallel", recipe.distillation.parallel, teachers, gpus))
    yield list(_layouts(recipe, "policy.parallel", policy.parallel, [shape], gpus))
    if generation.backend == "vllm":
        key, share = "policy.generation.vllm_cfg", generation.vllm_cfg.gpu_memory_utilization
        shares = sorted((tenths / 10 for tenths in range(1, 10)), key=lambda each: abs(each - share))
        yield [{f"{key}.gpu_memory_utilization": each} for each in shares]
        span, replicas = generation.vllm_cfg.tensor_parallel_size, generation.replicas
        yield [
            {f"{key}.tensor_parallel_size": size}
            | ({REPLICAS: max(1, replicas * span // size)} if replicas and replicas > 1 else {})
            for size in (2, 4, 8)
            if size > span and shape.heads % size == 0 and (shape.key_heads % size == 0 or size % shape.key_heads == 0)
        ]
    yield [
        {"policy.train_mb_tokens": n} for n in _halvings(recipe.micro_batch_tokens, policy.max_total_sequence_length)
    ]
    yield [{"policy.logprob_chunk_size": n} for n in _halvings(policy.logprob_chunk_size, 128)]
    rows = generation.batch_size or (256 if generation.backend == "vllm" else generation.decode_batch_size)
    yield [{BATCH_SIZE: n} for n in _halvings(rows, 4)]


def _layouts(
    recipe: Recipe, section: str, now: ParallelConfig, shapes: Sequence[ModelShape], gpus: int
) -> Iterator[Changes]:
    """Layouts that all the models can take on the GPUs that the trainer may have. The least split come first."""
    generation, is_apart = recipe.policy.generation, recipe.needs_generator and recipe.why_separate_gpus
    is_megatron, span = recipe.policy.backend == "megatron", generation.vllm_cfg.tensor_parallel_size
    sizes = range(1, 9) if all(shape.can_shard for shape in shapes) else []
    splits = sorted(product(sizes, sizes, sizes if is_megatron else [1]), key=math.prod)
    for ranks in dict.fromkeys([gpus // 2, gpus * 3 // 4, gpus - span] if is_apart else [gpus]):
        room = (gpus - ranks if is_apart else gpus) // span
        fewer = {REPLICAS: room} if (generation.replicas or 0) > room else {}
        for context, tensor, pipeline in splits:
            data, rest = divmod(ranks, tensor * context * pipeline)
            if (
                data < 1
                or rest
                or any(
                    shape.layers % pipeline or not _can_split(shape, tensor, context, is_megatron) for shape in shapes
                )
            ):
                continue
            expert = math.gcd(data, *(shape.expert_count or 1 for shape in shapes)) if is_megatron else 1
            layout = {"data": data, "tensor": tensor, "context": context, "pipeline": pipeline, "expert": expert}
            layout["sequence"] = tensor > 1
            yield {f"{section}.{key}": size for key, size in layout.items() if size != getattr(now, key)} | fewer


def _can_split(shape: ModelShape, tensor: int, context: int, is_megatron: bool) -> bool:
    divisible = shape.megatron_tensor_limit if is_megatron else shape.tensor_limit
    return divisible % tensor == 0 and (
        context == 1 or (shape.can_split_rows and shape.heads % (tensor * context) == 0)
    )


def _shorter_sequences(recipe: Recipe) -> Iterator[Changes]:
    policy = recipe.policy
    for length in _halvings(policy.max_total_sequence_length, 512):
        yield {LENGTH: length} | ({"policy.train_mb_tokens": length} if policy.train_mb_tokens else {})


def _halvings(start: int, least: int) -> Iterator[int]:
    while start > least:
        yield (start := max(start // 2, least))
