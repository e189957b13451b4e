"""A trained model's `config.json`, for transformers 4 as well as 5, and for the engines built on either.

transformers 5 renames fields as it loads a config, and a reader that misses its own name silently takes a default.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from stepwell.workers.models.files import CONFIG, GENERATION_CONFIG

_OF_THE_START_ONLY = ("quantization_config", "compression_config", "transformers_weights", "auto_map", "_name_or_path")
_RENAMED = ("num_experts", "num_local_experts", "n_routed_experts")
"""transformers 5 may save a family's field under another of these names than it was published with."""
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


def write_configs(
    model: PreTrainedModel, model_dir: Path, folder: Path, dtype: torch.dtype, *, is_untied: bool = False
) -> None:
    """Writes the starting model's fields, and those that it left to a default. `model` may be only its text part."""
    stored = json.loads((model_dir / CONFIG).read_bytes(), object_hook=_untag_float)
    config = AutoConfig.from_pretrained(model_dir)
    fields = _for_all_readers(stored, config, str(dtype).removeprefix("torch."))
    if config.model_type == model.config.model_type or not fields.get("architectures"):
        fields["architectures"] = [type(model).__name__]
    if is_untied:
        fields["tie_word_embeddings"] = fields.get("text_config", fields)["tie_word_embeddings"] = False
    (folder / CONFIG).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
    # transformers loads generation configs that it then refuses to save, so the file is copied instead.
    if (model_dir / GENERATION_CONFIG).exists():
        shutil.copyfile(model_dir / GENERATION_CONFIG, folder / GENERATION_CONFIG)


def _for_all_readers(stored: dict[str, Any], config: PreTrainedConfig, dtype: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(config.to_json_string(), object_hook=_untag_float)
    # If the starting model has the older fields, they stay the only ones, so that editing them for YaRN has an effect.
    rope = fields.pop("rope_parameters", None)
    older = _older_rope_fields(rope, config.model_type) if rope else {}
    fields |= {name: getattr(config, name) for name in _RENAMED if name in config.attribute_map}
    fields |= stored | older if "rope_parameters" in stored else older | stored
    fields |= {"dtype": dtype, "torch_dtype": dtype}
    if config.model_type == "granitemoehybrid":
        fields["layer_types"] = [_GRANITE_LAYERS.get(kind, kind) for kind in config.layer_types]
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            fields[name] = _for_all_readers(stored.get(name) or {}, part, dtype)
    return {name: value for name, value in fields.items() if name not in _OF_THE_START_ONLY}


def _older_rope_fields(rope: dict[str, Any], family: str) -> dict[str, Any]:
    if family in ("gemma3_text", "gemma3n_text", "olmo3"):
        local = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]} if family != "olmo3" else {}
        return _older_rope_fields(rope["full_attention"], "") | local
    if "rope_theta" not in rope:  # one set for each type of layer, in a family that transformers 4 lacks
        return {}
    fields: dict[str, Any] = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in fields}
    if family == "phi3" and rope["rope_type"] == "longrope":  # transformers 4 refuses any other key
        scaling = {"type": "longrope"} | {name: rope[name] for name in ("short_factor", "long_factor")}
    if family.startswith("gpt_neox"):
        fields |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    is_plain = scaling.keys() <= {"rope_type", "type"} and rope["rope_type"] == "default"
    return fields | ({} if is_plain else {"rope_scaling": scaling})


def _untag_float(fields: dict[str, Any]) -> Any:
    """Only transformers 5 reads an infinity that is written as an object."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields
