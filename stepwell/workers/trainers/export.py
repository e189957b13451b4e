"""Writing a Hugging Face folder. All ranks gather each tensor, and one keeps a file's worth of them in main memory."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from stepwell.workers.models.skeleton import INDEX, WEIGHTS, build_skeleton

GENERATION_CONFIG = "generation_config.json"
FILE_BYTES = 5 * 10**9


def write_model(
    tensors: dict[str, Tensor], gather: Callable[[str], Tensor], is_writer: bool, model_dir: Path, folder: Path
) -> None:
    """`tensors` give only names and sizes. The values come from `gather`."""
    files = _plan_files(tensors)
    skeleton = build_skeleton(model_dir)
    index: dict[str, str] = {}
    with system_errors(folder):
        for file, names in files.items():
            gathered = {}
            for name in names:
                tensor = gather(name)
                if is_writer:
                    gathered[name] = tensor.cpu()
            if is_writer:
                # Other engines know the weights only by the names and shapes that the family was published with.
                published = revert_weight_conversion(skeleton, gathered)
                write_tensors(published, folder / file)
                index |= dict.fromkeys(published, file)
        if is_writer:
            if len(files) > 1:
                metadata = {"total_size": sum(map(_size, tensors.values()))}
                (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": index}, indent=2))
            write_configs(skeleton, model_dir, folder)
            AutoTokenizer.from_pretrained(model_dir).save_pretrained(folder)


def write_configs(model: PreTrainedModel, model_dir: Path, folder: Path) -> None:
    model.config.save_pretrained(folder)
    # transformers loads generation configs that it then refuses to save, so the file is copied instead.
    if (model_dir / GENERATION_CONFIG).exists():
        shutil.copyfile(model_dir / GENERATION_CONFIG, folder / GENERATION_CONFIG)


@contextmanager
def system_errors(folder: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk, and the like, only in the text of their own errors."""
    try:
        yield
    except Exception as error:
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            code = int(match[1])
            raise OSError(code, os.strerror(code), str(folder)) from error
        raise


def _plan_files(tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    """A numbered layer stays in one file, because several of its weights may be published as one."""
    files: list[list[str]] = []
    room = 0
    for _, group in groupby(tensors, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        names = list(group)
        size = sum(_size(tensors[name]) for name in names)
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1] += names
        room -= size
    if len(files) == 1:
        return {WEIGHTS: files[0]}
    return {f"model-{i:05}-of-{len(files):05}.safetensors": names for i, names in enumerate(files, 1)}


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
