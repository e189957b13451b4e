"""How much a run needs the store to hold, from its recipe and the headers of the model's files."""

import json
import math
from pathlib import Path

from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput

GIB = 2**30
_BYTES_PER_TOKEN = 24
"""For a token's id, two logprobs and its text. A teacher's logprob takes 4 more."""


def node_capacity(recipe: Recipe, model_dir: Path, nodes: int, validation_rows: int) -> int:
    """Keys are spread by hash and failed attempts stay until their step ends, so the default is generous."""
    if recipe.data_plane.capacity_gib:
        return int(recipe.data_plane.capacity_gib * GIB)
    config = recipe.algorithm
    validation_rows = min(validation_rows, config.max_val_samples or validation_rows)
    replies = config.val_num_generations_per_prompt * recipe.needs_generator
    if recipe.offline:
        replies += recipe.offline.replies_per_row
    elif recipe.distillation:  # the teacher's KL may take replies of its own
        replies *= 2
    samples = config.max_samples_per_step + validation_rows * replies
    # Episodes are stored whole for their rewards, and as rows, of which an agent may give several.
    # So may a conversation of SFT.
    samples *= 8 if recipe.env.has_agent or recipe.sft else 2 if recipe.env.has_episodes else 1
    tokens = recipe.recovery.max_attempts * samples * recipe.policy.max_total_sequence_length
    batches = tokens * (_BYTES_PER_TOKEN + 4 * bool(recipe.distillation))
    weights = _published_parameters(recipe, model_dir) * (2 if recipe.policy.precision == "bfloat16" else 4)
    # Pickled weights have no header to read. In fp32 they take at most twice their files' size.
    weights = weights or 2 * sum(file.stat().st_size for file in model_dir.glob("pytorch_model*.bin"))
    return GIB // 4 + (batches + weights * recipe.needs_generator) * (3 if nodes > 1 else 2) // (2 * nodes)


def check_capacity(recipe: Recipe, model_dir: Path, nodes: int, *, has_gpus: bool) -> None:
    precision, capacity = recipe.policy.precision, recipe.data_plane.capacity_gib
    if capacity is None or not recipe.needs_generator:  # only a generator's weights pass through the store
        return
    is_halved = precision == "bfloat16" or (precision == "auto" and has_gpus)
    needed = _published_parameters(recipe, model_dir) * (2 if is_halved else 4) / GIB
    if capacity * nodes < needed:
        raise BadInput(
            f"data_plane.capacity_gib: {nodes} x {capacity:g} GiB can't hold the model's weights, which take "
            f"{needed:.3g} GiB. Raise it well above {needed / nodes:.3g}, or set it to null."
        )


def _published_parameters(recipe: Recipe, model_dir: Path) -> int:
    shapes = []
    for file in model_dir.glob("*.safetensors"):
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        shapes += [entry["shape"] for name, entry in header.items() if name != "__metadata__"]
    if recipe.policy.lora.enabled:
        return sum(recipe.policy.lora.dim * sum(shape) for shape in shapes if len(shape) == 2)
    return sum(map(math.prod, shapes))
