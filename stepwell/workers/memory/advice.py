"""Looks for a few overrides with which a recipe fits."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stepwell.configs.recipe import Recipe
from stepwell.workers.memory.shape import ModelShape

CHECKPOINTING, OFFLOAD = "policy.activation_checkpointing", "policy.generation.colocated.offload"
LORA, LENGTH = "policy.lora.enabled", "policy.max_total_sequence_length"
CHANGE_THE_RESULT = (LORA, LENGTH)
"""The other overrides change only the speed, and rounding."""

Changes = dict[str, Any]
Excess = Callable[[Changes], float]
"""By how many bytes the changed recipe misses. Infinite if it is not valid."""


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """A copy with other values under those dotted keys. Raises `ValueError` if they contradict the rest."""
    settings = recipe.model_dump()
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = settings
        for each in sections:
            section = section[each]
        section[name] = value
    return Recipe.model_validate(settings)


def search(recipe: Recipe, shape: ModelShape, gpus: int, aims: list[Excess]) -> Changes:
    """Tries the settings that cost least first, and for those the roomiest aim first. Empty if nothing helps."""
    cheap = list(_cheap_remedies(recipe, shape, gpus))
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


def _cheap_remedies(recipe: Recipe, shape: ModelShape, gpus: int) -> Iterator[list[Changes]]:
    """Each remedy's options, from the mildest on."""
    policy, generation = recipe.policy, recipe.policy.generation
    yield [{OFFLOAD: True}] * (generation.colocated.offload is False)
    yield [{CHECKPOINTING: True}] * (policy.activation_checkpointing is False and shape.has_marked_layers)
    yield list(_layouts(recipe, shape, gpus))
    if generation.backend == "vllm":
        key, share = "policy.generation.vllm_cfg", generation.vllm_cfg.gpu_memory_utilization
        shares = sorted((tenths / 10 for tenths in range(1, 10)), key=lambda each: abs(each - share))
        yield [{f"{key}.gpu_memory_utilization": each} for each in shares]
        span, replicas = generation.vllm_cfg.tensor_parallel_size, generation.replicas
        yield [
            {f"{key}.tensor_parallel_size": size}
            | ({"policy.generation.replicas": max(1, replicas * span // size)} if replicas and replicas > 1 else {})
            for size in (2, 4, 8)
            if size > span and shape.heads % size == 0 and max(size, shape.key_heads) % min(size, shape.key_heads) == 0
        ]
    yield [
        {"policy.train_mb_tokens": n} for n in _halvings(policy.micro_batch_tokens, policy.max_total_sequence_length)
    ]
    yield [{"policy.logprob_chunk_size": n} for n in _halvings(policy.logprob_chunk_size, 128)]
    rows = generation.batch_size or (256 if generation.backend == "vllm" else generation.decode_batch_size)
    yield [{"policy.generation.batch_size": n} for n in _halvings(rows, 4)]


def _layouts(recipe: Recipe, shape: ModelShape, gpus: int) -> Iterator[Changes]:
    """Layouts that the model can take, on all the GPUs or on half. Those that communicate least come first."""
    now, is_megatron = recipe.policy.parallel, recipe.policy.backend == "megatron"
    sizes = range(1, 9) if shape.can_shard else []
    for ranks in dict.fromkeys([gpus, gpus - 1, gpus // 2] if recipe.why_separate_gpus else [gpus]):
        layouts = [
            {"data": ranks // (tensor * context * pipeline), "tensor": tensor, "context": context, "pipeline": pipeline}
            for tensor in sizes
            for context in sizes
            for pipeline in (sizes if is_megatron else [1])
            if ranks and ranks % (tensor * context * pipeline) == 0 and shape.layers % pipeline == 0
            if _can_split(shape, tensor, context, is_megatron)
        ]
        for layout in sorted(layouts, key=lambda each: -each["data"]):
            experts = [n for n in range(1, layout["data"] + 1) if layout["data"] % n == shape.expert_count % n == 0]
            layout["expert"] = max(experts) if is_megatron and shape.expert_count else 1
            layout["sequence"] = layout["tensor"] > 1
            yield {f"policy.parallel.{key}": value for key, value in layout.items() if value != getattr(now, key)}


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
