"""Which of a model's files transformers loads. Imports no torch."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stepwell.errors import BadInput

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SAFETENSORS, SAFETENSORS_INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHTS = (SAFETENSORS, SAFETENSORS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that may hold a model's weights, in the order in which transformers looks for them."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
START_ADAPTER = "start-adapter/lora.safetensors"
"""Where a merged model keeps the adapter that went into it. In a subfolder, or vLLM would load it as weights."""
TEMPLATES = "additional_chat_templates"
TOKENIZER_CONFIG = "tokenizer_config.json"
SLOW_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")
"""transformers 5 no longer writes these, and slow tokenizers and GGUF converters still read them."""
PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)
SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".codes", ".spm", ".tokenizer")
"""The suffixes of configs, vocabularies and templates."""


def weight_names(folder: Path, has: Callable[[str], bool] | None = None) -> list[str]:
    """The first of `WEIGHTS` that the model has and, if that is an index, its shards. `has` may fetch the file."""
    choices: tuple[str, ...] = WEIGHTS
    with suppress(OSError, ValueError, LookupError, TypeError):  # a broken config is reported where it is loaded
        choices = (json.loads((folder / CONFIG).read_bytes())["transformers_weights"] or WEIGHTS[0],)
    name = next(filter(has or (lambda name: (folder / name).is_file()), choices), None)
    if name is None or not name.endswith(".index.json"):
        return [name] if name else []
    try:
        return [name, *sorted(map(str, set(json.loads((folder / name).read_bytes())["weight_map"].values())))]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadInput(f"policy.model_name: {folder / name} is damaged. Get the model again.") from None


def missing_file(folder: Path) -> str | None:
    """The config or a file of weights, if the folder lacks one."""
    names = [CONFIG, *(weight_names(folder) or [f"{WEIGHTS[0]} or {WEIGHTS[2]}"])]
    return next((name for name in names if not (folder / name).is_file()), None)


def loadable_files(folder: Path) -> list[Path]:
    """All that it takes to load the model and to give the folder's digest, relative to the folder."""
    found = (*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*"), folder / START_ADAPTER)
    kept = {file for file in found if file.suffix in (*SMALL_FILES, ".safetensors") and file.is_file()}
    return sorted({file.relative_to(folder) for file in kept} | set(map(Path, weight_names(folder))))
