"""Builds the trainer worker, or the user's subclass of it."""

import inspect
import sys
from pathlib import Path

import torch

from stepwell.configs.policy import PolicyConfig
from stepwell.environments.functions import import_source
from stepwell.errors import BadInput
from stepwell.startup import keep_freed_memory
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.actors.trainer import TrainerWorker
from stepwell.workers.actors.user_code import locate_extension, with_local_code
from stepwell.workers.training.torch.layout import check_layout

_KEY = "policy.worker_extension_cls"


def build_trainer(setup: WorkerSetup) -> TrainerWorker:
    worker = _worker_class(with_local_code(setup.recipe, setup.code).policy)(setup)
    worker.finish_starting()
    if not torch.cuda.is_available():
        keep_freed_memory()  # only now, since loading needs memory that training never does
    return worker


def check_trainer(policy: PolicyConfig, model_dir: Path) -> None:
    """Refuses what could not be built, before anything is reserved for it."""
    _worker_class(policy)
    if policy.backend == "megatron":
        from stepwell.workers.training.megatron.check import check_megatron

        check_megatron(model_dir, policy)
    else:
        check_layout(model_dir, policy)


def _worker_class(policy: PolicyConfig) -> type[TrainerWorker]:
    if not policy.worker_extension_cls:
        return TrainerWorker
    source, name, root = locate_extension(policy.worker_extension_cls)
    if root and root not in sys.path:
        sys.path.insert(0, root)
    module = import_source(source, _KEY)
    found = getattr(module, name, None)
    if found is None:
        known = [key for key, value in vars(module).items() if _is_worker(value) and value is not TrainerWorker]
        raise BadInput(f"{_KEY}: {source} has no {name}. " + (f"Did you mean {known[0]}?" if known else "Define it."))
    if not _is_worker(found):
        raise BadInput(f"{_KEY}: {name} must be a plain subclass of stepwell.TrainerWorker, without @ray.remote.")
    worker_class: type[TrainerWorker] = found
    for method, arguments in (("__init__", "self, setup"), ("loss", "self, inputs")):
        try:
            inspect.signature(getattr(worker_class, method)).bind(None, None)
        except TypeError:
            raise BadInput(f"{_KEY}: {name}.{method} must take ({arguments}).") from None
    return worker_class


def _is_worker(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, TrainerWorker)
