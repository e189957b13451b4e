"""The trained model as a Hugging Face folder, or its adapters as a peft folder."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoTokenizer

from stepwell.configs.policy import Policy
from stepwell.workers.models.lora import ADAPTER, adapted_layers, adapter_config, trained_parameters
from stepwell.workers.trainers.export import system_errors, write_model, write_tensors
from stepwell.workers.trainers.torch.fsdp import base_tensors
from stepwell.workers.trainers.torch.setup import Network
from stepwell.workers.trainers.torch.shards import whole


def export_model(network: Network, model_dir: Path, folder: Path) -> None:
    tensors = unique_tensors(network.model)
    adapted = {f"{name}.weight": layer for name, layer in adapted_layers(network.model).items()}

    def gather(name: str) -> Tensor:
        return whole(tensors[name]) + _delta(adapted[name]) if name in adapted else whole(tensors[name])

    write_model(tensors, gather, network.rank == 0, model_dir, folder)


def export_adapters(network: Network, policy: Policy, model_dir: Path, folder: Path) -> None:
    model = network.model
    if not (layers := adapted_layers(model)):
        raise ValueError("This trainer has no adapters to export.")
    tensors = {
        f"base_model.model.{name.removesuffix(f'.{ADAPTER}.weight')}.weight": whole(parameter).cpu()
        for name, parameter in trained_parameters(model).items()
    }
    if network.rank == 0:
        with system_errors(folder):
            write_tensors(tensors, folder / "adapter_model.safetensors")
            adapter_config(model, policy, list(layers)).save_pretrained(str(folder))
            AutoTokenizer.from_pretrained(model_dir).save_pretrained(folder)


def unique_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a model file holds. A tied parameter comes under its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in base_tensors(model).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _delta(layer: Any) -> Tensor:
    product = whole(layer.lora_B[ADAPTER].weight) @ whole(layer.lora_A[ADAPTER].weight)
    delta: Tensor = (product.T if layer.fan_in_fan_out else product) * layer.scaling[ADAPTER]
    return delta
