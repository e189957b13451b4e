"""Turns a model's name into a folder at a pinned revision. Imports no torch."""

from collections.abc import Callable
from pathlib import Path

import xxhash

from stepwell.configs.policy import Policy
from stepwell.errors import BadInput
from stepwell.records.files import file_digest
from stepwell.records.schema import ModelInfo

_SUFFIXES = (".json", ".safetensors", ".jinja", ".txt", ".model", ".tiktoken")


def resolve_model(policy: Policy, pinned: ModelInfo | None, registry: Callable[[str], tuple[Path, str]]) -> ModelInfo:
    """Downloads the model if need be. A name that a run has `pinned` keeps meaning the same commit or version.

    `registry` turns an MLflow URI into a folder and the URI of the exact version.
    """
    name, pinned = policy.model_name, pinned if pinned and pinned.name == policy.model_name else None
    if _is_hub_id(name):
        folder = _download(name, (pinned and pinned.revision) or policy.revision)
        _check_files(folder)
        return ModelInfo(name=name, revision=folder.name, folder=str(folder))
    if policy.revision:
        raise BadInput(f"policy.revision is for hub models, and {name} is not one. Remove it.")
    folder, registered = Path(name), None
    if pinned and pinned.registered and Path(pinned.folder).is_dir():
        folder, registered = Path(pinned.folder), pinned.registered
    elif not folder.is_absolute():
        folder, registered = registry((pinned and pinned.registered) or name)
    _check_files(folder)
    return ModelInfo(name=name, revision=_digest(folder), folder=str(folder), registered=registered)


def model_folder(model: ModelInfo) -> Path:
    """Where this node has the model. Another node than the driver's fetches a hub model for itself."""
    if Path(model.folder).is_dir():
        return Path(model.folder)
    if not _is_hub_id(model.name):
        raise BadInput(f"policy.model_name: {model.folder} is gone, or is on a disk that this node does not share.")
    return _download(model.name, model.revision)


def check_unchanged(model: ModelInfo) -> None:
    if not _is_hub_id(model.name) and _digest(model_folder(model)) != model.revision:
        raise BadInput(f"policy.model_name: {model.folder} has changed since the run began. Put its files back.")


def _is_hub_id(name: str) -> bool:
    return ":/" not in name and not Path(name).is_absolute()


def _digest(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for file in sorted(folder.iterdir()):
        if file.suffix in _SUFFIXES and file.is_file():
            digest.update(f"{file.name} {file_digest(file)}\n".encode())
    return digest.hexdigest()


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download  # slow to import

    try:
        wanted = [f"*{suffix}" for suffix in _SUFFIXES]
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"policy.model_name: {name!r} is not a folder, and the Hugging Face hub didn't supply it: {cause}\n"
            "Check the name and the network; a gated model needs HF_TOKEN."
        ) from None


def _check_files(folder: Path) -> None:
    if not folder.is_dir():
        raise BadInput(f"policy.model_name: there is no folder {folder}. Name a model's folder or hub id.")
    for pattern in ("config.json", "*.safetensors"):
        if not any(folder.glob(pattern)):
            raise BadInput(f"policy.model_name: {folder} has no {pattern}. Write it with `save_pretrained`.")
