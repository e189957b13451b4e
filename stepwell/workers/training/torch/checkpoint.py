"""Checkpoints that load at any layout.

One rank writes `model.safetensors` and `optimizer.safetensors`. Without adapters, that is a Hugging Face folder.
Several ranks write `model.R-of-N.safetensors` and `optimizer.R-of-N.safetensors`, each with its own parts of the
tensors. Those files' metadata has `parts`: for each name, the whole tensor's shape and where the part starts.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from stepwell.errors import RunFailed
from stepwell.workers.models.lora import adapted_layers, trained_parameters
from stepwell.workers.training.export_config import write_configs
from stepwell.workers.training.optimizer import MOMENTS
from stepwell.workers.training.snapshot import Destination, Snapshot, Staging, Verifier
from stepwell.workers.training.torch.export import unique_tensors
from stepwell.workers.training.torch.fsdp import is_duplicate
from stepwell.workers.training.torch.loan import Loan
from stepwell.workers.training.torch.setup import Network
from stepwell.workers.training.torch.shards import copy_into_shard, local, local_ranges
from stepwell.workers.training.torch.tensor_file import read_safetensors, read_whole, write_safetensors


class _File(NamedTuple):
    name: str
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


@torch.no_grad()
def take_snapshot(
    network: Network, adamw: torch.optim.AdamW, model_dir: Path, staging: Staging, loan: Loan
) -> Snapshot:
    """A GPU's tensors are copied to `staging`. A CPU's are lent, and may change only after `loan.recall`."""
    model = network.model
    optimizer: dict[str, Tensor] = {}
    for name, parameter in trained_parameters(model).items():
        # A count of 0 tells a parameter that has no moments yet from one whose moments were lost.
        state = adamw.state.get(parameter) or {"step": torch.zeros(())}
        optimizer |= {f"{name}.{key}": tensor for key, tensor in state.items()}
    adapters = bool(adapted_layers(model))
    weights: dict[str, Tensor] = dict(trained_parameters(model)) if adapters else unique_tensors(model)
    files = [_own_file(network, weights, "model"), _own_file(network, optimizer, "optimizer")]
    if lends := network.compute.device.type == "cpu":
        files = [file._replace(tensors=loan.lend(file.tensors)) for file in files]
    else:
        copies = staging.copy({(file.name, name): each for file in files for name, each in file.tensors.items()})
        files = [file._replace(tensors={name: copies[file.name, name] for name in file.tensors}) for file in files]

    def write(destination: Destination) -> None:
        for file in files:
            with destination.create(destination.folder / file.name) as stream:
                write_safetensors(stream, file.tensors, file.metadata, loan.read if lends else read_whole)
        if network.rank == 0 and not adapters:
            write_configs(model, model_dir, destination.folder, torch.float32)

    return write


@torch.no_grad()
def load_checkpoint(model: nn.Module, adamw: torch.optim.AdamW, folder: Path, verifier: Verifier | None) -> None:
    parameters, path = trained_parameters(model), folder / "optimizer.safetensors"
    stored: dict[str, Tensor] = {}
    if verifier:
        # A new trainer on one CPU rank takes what it reads as its moments, and so reads most bytes only once.
        if not adamw.state and all(type(each) is nn.Parameter and each.is_cpu for each in parameters.values()):
            with suppress(OSError), verifier.open(path) as stream:  # several ranks write other files
                stored = read_safetensors(stream, path.stat().st_size)
        verifier.verify()
    adamw.state.clear()
    _read(dict(parameters), folder, "model")
    if _fits(stored, parameters):
        for name, parameter in parameters.items():
            adamw.state[parameter] = {key: stored[f"{name}.{key}"] for key in ("step", *MOMENTS)}
        return
    stored.clear()
    steps = {f"{name}.step": torch.zeros((), device=parameter.device) for name, parameter in parameters.items()}
    _read(steps, folder, "optimizer")
    moments: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        if (step := steps[f"{name}.step"]) > 0:
            adamw.state[parameter] = {"step": step} | {key: torch.empty_like(parameter) for key in MOMENTS}
            moments |= {f"{name}.{key}": adamw.state[parameter][key] for key in MOMENTS}
    _read(moments, folder, "optimizer")


def _fits(stored: dict[str, Tensor], parameters: Mapping[str, Tensor]) -> bool:
    """Whether every parameter has its step count and its moments there."""
    shapes = {f"{name}.{key}": each.shape for name, each in parameters.items() for key in MOMENTS}
    shapes |= {f"{name}.step": torch.Size() for name in parameters}
    return shapes == {name: each.shape for name, each in stored.items()}


def _own_file(network: Network, tensors: dict[str, Tensor], kind: str) -> _File:
    mesh, rank = network.mesh, network.rank
    if mesh is None or mesh.parallel.ranks == 1:
        file, metadata = f"{kind}.safetensors", {"format": "pt"}
    else:
        tensors = {name: tensor for name, tensor in tensors.items() if not is_duplicate(tensor, mesh)}
        starts = {name: [span.start for span in local_ranges(tensor)] for name, tensor in tensors.items()}
        parts = {name: [list(tensor.shape), starts[name]] for name, tensor in tensors.items()}
        file, metadata = f"{kind}.{rank}-of-{mesh.parallel.ranks}.safetensors", {"parts": json.dumps(parts)}
    return _File(file, {name: local(tensor) for name, tensor in tensors.items()}, metadata)


def _read(tensors: dict[str, Tensor], folder: Path, kind: str) -> None:
    """Every rank counts the parts of all files, so all notice a missing one."""
    paths = sorted(folder.glob(f"{kind}.*-of-*.safetensors")) or [folder / f"{kind}.safetensors"]
    missing = {name: tensor.numel() for name, tensor in tensors.items()}
    for path in paths:
        with _open(path) as file:
            parts = json.loads((file.metadata() or {}).get("parts", "{}"))
            for name in tensors.keys() & file.keys():
                stored = file.get_slice(name)
                size = stored.get_shape()
                shape, starts = parts.get(name, (size, [0] * len(size)))
                if (shape, stored.get_dtype()) != (list(tensors[name].shape), "F32"):
                    raise SafetensorError(f"{name} is {stored.get_dtype()} {shape}, unlike the model's")
                spans = [range(start, start + n) for start, n in zip(starts, size, strict=True)]
                copy_into_shard(tensors[name], stored, spans)
                missing[name] -= torch.Size(size).numel()
    if name := next((name for name, count in missing.items() if count), None):
        raise RunFailed(f"The checkpoint {folder} is incomplete: its {kind} files do not hold all of {name}.")


@contextmanager
def _open(path: Path) -> Iterator[safe_open]:
    try:
        # A memory map would hold the whole file in this process, and crash it if the file were cut short.
        with safe_open(path, framework="pt", backend="pread") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise RunFailed(f"The checkpoint file {path} is damaged or incomplete: {error}") from error
