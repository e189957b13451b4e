"""A PEFT adapter as the starting model: finding its base, and the merged model in the cache. Imports no torch."""

import json
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from stepwell.errors import BadInput, RunFailed
from stepwell.records import files
from stepwell.workers.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, missing_file


def base_of(adapter: Path) -> tuple[str, str | None]:
    """The name and revision of the base model of an adapter that can be merged."""
    if not missing_file(adapter):
        raise BadInput(
            f"policy.model_name: {adapter} holds both a whole model and an adapter, which may or may not be merged "
            "into it. Copy the files of the one that you mean to a folder of their own."
        )
    if not any((adapter / name).is_file() for name in ADAPTER_WEIGHTS):
        raise BadInput(f"policy.model_name: {adapter} has no {ADAPTER_WEIGHTS[0]}. Write it with `save_pretrained`.")
    return named_base(adapter)


def named_base(adapter: Path) -> tuple[str, str | None]:
    """As in the adapter's config. A relative path starts at the current folder, as in peft."""
    file = adapter / ADAPTER_CONFIG
    try:
        config = json.loads(file.read_bytes())
        name, revision = config["base_model_name_or_path"], config.get("revision")
        is_folder = Path(name).expanduser().is_dir()
    except (ValueError, LookupError, TypeError):
        name = None
    if not name:
        raise BadInput(f"policy.model_name: {file} names no base model. Set its base_model_name_or_path.")
    return (str(Path(name).expanduser().resolve()), None) if is_folder else (name, revision)


def merge_once(adapter: Path, base: Path, folder: Path) -> None:
    """Merges the adapter into its base in `folder`, unless that exists. So name it by a hash of both."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.is_dir():
            return
        with files.new_folder(folder) as partial:
            program = [sys.executable, "-P", "-m", "stepwell.workers.training.merge_adapter"]
            done = subprocess.run([*program, adapter, base, partial], capture_output=True, errors="replace")
            if done.returncode:
                raise RunFailed(
                    f"merging {adapter} into its base ended with status {done.returncode}. It takes 4 bytes of main "
                    f"memory per parameter.\n{done.stderr[-2000:]}"
                )
            if done.stdout:
                raise BadInput(done.stdout)
