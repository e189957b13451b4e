"""The transformers generator."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from stepwell.configs.policy import PolicyConfig, SamplingConfig
from stepwell.workers.models.compute import configure, half_the_threads, load_model
from stepwell.workers.models.linear import has_onednn
from stepwell.workers.models.lora import add_adapters
from stepwell.workers.models.packed import enable_packing
from stepwell.workers.rollout.checks import check_requests
from stepwell.workers.rollout.protocol import Reply, Request
from stepwell.workers.rollout.stops import StopStrings
from stepwell.workers.rollout.transformers.decode import decode
from stepwell.workers.rollout.transformers.decoders import PlainDecoder, SharedPrefixDecoder
from stepwell.workers.rollout.transformers.fused import FusedRunner, can_fuse
from stepwell.workers.rollout.transformers.runner import ModelRunner, PlainRunner
from stepwell.workers.transfer.parking import Parking, release_cached_memory
from stepwell.workers.transfer.receiver import open_route
from stepwell.workers.transfer.routes import Route


class TransformersGenerator:
    """A `GeneratorBackend`. The weights are its only state: a cache lasts for one batch."""

    def __init__(self, model_dir: Path, policy: PolicyConfig, *, threads: int) -> None:
        self._compute = compute = configure(policy, threads)
        with half_the_threads():
            model, prepack = load_model(model_dir, compute, compute.dtype), compute.takes_onednn and has_onednn()
            self._plain_model = None if enable_packing(model) else model
            fuses = not (self._plain_model or policy.lora.enabled) and can_fuse(model.config, prepack=prepack)
        if policy.lora.enabled:
            add_adapters(model, policy)
        self._runner: ModelRunner = FusedRunner(model, prepack=prepack) if fuses else PlainRunner(model)
        self._batch_size = policy.generation.decode_batch_size
        self._stop_strings = StopStrings(model_dir, policy.generation.stop_strings)
        self._trained, self._frozen = Parking(compute.device, "unneeded"), Parking(compute.device, "frozen")

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], sampling: SamplingConfig | None, stop_ids: Collection[int]
    ) -> list[list[Reply]]:
        check_requests(requests)

        def stops(ids: list[int]) -> bool:
            return ids[-1] in stop_ids or self._stop_strings.end(ids)

        replies: list[list[Reply]] = [[] for _ in requests]
        for batch in _batches(requests, self._batch_size, equal_lengths=bool(self._plain_model)):
            parts = list(batch.values())
            longest = max(part.max_new_tokens for part in parts)
            plain = self._plain_model
            decoder = PlainDecoder(plain) if plain else SharedPrefixDecoder(self._runner, self._compute.dtype, longest)
            decoded = iter(decode(decoder, parts, sampling, stops, self._compute.device))
            for index, part in batch.items():
                replies[index] += [next(decoded) for _ in part.seeds]
        return replies

    @torch.no_grad()
    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._runner.load(tensors)

    def open_routes(self, routes: Sequence[Route]) -> None:
        (route,) = routes
        self._receiver = open_route(route, self._compute.device)

    def receive_weights(self, version: str) -> None:
        with closing(self._receiver.receive(version)) as tensors:
            self.load_weights(tensors)

    def sleep(self) -> None:
        self._place(on_device=False)
        release_cached_memory(self._compute.device)

    def wake(self, *, with_cache: bool) -> None:
        self._place(on_device=True)

    def describe(self) -> dict[str, str]:
        return self._compute.describe()

    def _place(self, on_device: bool) -> None:
        trained, frozen = self._runner.weights()
        self._trained.place(trained, on_device)
        self._frozen.place(frozen, on_device)


def _batches(requests: Sequence[Request], size: int, equal_lengths: bool) -> Iterator[dict[int, Request]]:
    """Requests by index, at most `size` replies at a time. Only a request larger than that is split."""
    batch: dict[int, Request] = {}
    rows = length = 0
    for index, request in sorted(enumerate(requests), key=lambda item: len(item[1].prompt_ids)):
        for start in range(0, len(request.seeds), size):
            seeds = request.seeds[start : start + size]
            if batch and (rows + len(seeds) > size or (equal_lengths and len(request.prompt_ids) != length)):
                yield batch
                batch, rows = {}, 0
            batch[index] = replace(request, seeds=seeds)
            rows, length = rows + len(seeds), len(request.prompt_ids)
    if batch:
        yield batch
