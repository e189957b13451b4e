"""The transformers generator."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from stepwell.configs.policy import PolicyConfig, SamplingConfig
from stepwell.errors import DataLost
from stepwell.workers.models.compute import configure, half_the_threads, load_model
from stepwell.workers.models.linear import has_onednn
from stepwell.workers.models.lora import add_adapters
from stepwell.workers.models.packed import enable_packing
from stepwell.workers.models.vision import VisionTower, placeholder_ids
from stepwell.workers.rollout.checks import check_requests
from stepwell.workers.rollout.protocol import Reply, Request, TurnRequest
from stepwell.workers.rollout.stops import StopStrings
from stepwell.workers.rollout.transformers.continuous import ContinuousBatcher
from stepwell.workers.rollout.transformers.decode import decode
from stepwell.workers.rollout.transformers.decoders import Decoder, SharedPrefixDecoder
from stepwell.workers.rollout.transformers.fused import FusedRunner, can_fuse, fusable_skeleton
from stepwell.workers.rollout.transformers.fused_layer import Layout
from stepwell.workers.rollout.transformers.invariant import BatchInvariant
from stepwell.workers.rollout.transformers.plain import PaddedDecoder, PlainDecoder, can_pad
from stepwell.workers.rollout.transformers.prefix_cache import PrefixCache
from stepwell.workers.rollout.transformers.prompts import PromptEncoder
from stepwell.workers.rollout.transformers.rope import DynamicRope
from stepwell.workers.rollout.transformers.runner import ModelRunner, PlainRunner
from stepwell.workers.rollout.transformers.sampler import Sampler
from stepwell.workers.rollout.transformers.serial import SerialQueue
from stepwell.workers.rollout.transformers.turn import Turn
from stepwell.workers.rollout.transformers.versions import WeightVersions
from stepwell.workers.transfer.parking import Parking, release_cached_memory
from stepwell.workers.transfer.receiver import open_route
from stepwell.workers.transfer.routes import Route
from stepwell.workers.transfer.shared_memory import SharedMemoryReceiver

CACHE_BYTES = 2 * 2**30
"""The prefix cache of all versions together grows up to this, and further only for the requests being decoded."""

Weights = Iterable[tuple[str, Tensor]]


class TransformersGenerator:
    """A `GeneratorBackend`. `generate` has a cache for each batch, and only `TurnRequest`s use the prefix cache.

    One that `serves_episodes` always has a copy of its weights: it decodes while the trainer works, and keeps versions.
    """

    def __init__(
        self,
        model_dir: Path,
        policy: PolicyConfig,
        *,
        threads: int,
        serves_episodes: bool = False,
        awaits_weights: bool = False,
    ) -> None:
        self._compute = compute = configure(policy, threads)
        layout: Layout = "torch"
        if compute.takes_onednn and has_onednn():
            layout = "prepacked" if serves_episodes else "onednn"
        with half_the_threads():
            all_arrive = awaits_weights and not (policy.lora.enabled or policy.vision.enabled)
            skeleton = fusable_skeleton(model_dir, compute, layout) if all_arrive else None
            model = skeleton or load_model(model_dir, compute, compute.dtype, policy.vision)
            self._plain_model = None if skeleton or enable_packing(model) else model
            fuses = skeleton or (not (self._plain_model or policy.lora.enabled) and can_fuse(model.config, layout))
            self._pads = bool(self._plain_model) and can_pad(model.config)
        if policy.lora.enabled:
            add_adapters(model, policy)
        self._tower = VisionTower(model, model_dir, policy.vision, compute.device) if policy.vision.enabled else None
        self._encode = PromptEncoder(self._tower, compute.device, is_trained=policy.vision.train_tower)
        self._sampler = Sampler(placeholder_ids(model.config) if self._tower else [], compute.device)
        fused = FusedRunner(model, compute.device, layout) if fuses else None
        self._runner: ModelRunner = fused or PlainRunner(model, self._tower)
        self._borrower = None if serves_episodes else fused
        self._lender: SharedMemoryReceiver | None = None
        """Of the weights in use, if they are not a copy."""
        self._batch_size = policy.generation.decode_batch_size
        self._stop_strings = StopStrings(model_dir, policy.generation.stop_strings)
        self._trained, self._frozen = Parking(compute.device, "unneeded"), Parking(compute.device, "frozen")
        self._rope = DynamicRope(model, compute.device)
        self._cache = PrefixCache(CACHE_BYTES)
        self._versions = WeightVersions(self._runner, self._cache.drop)
        self._kernels = BatchInvariant() if compute.device.type == "cpu" else None
        kernels = self._kernels or nullcontext()
        self._batcher = ContinuousBatcher(
            self._runner, self._sampler, kernels, compute.device, self._batch_size, self._cache
        )
        self._serial = SerialQueue(self._make_decoder, self._sampler, self._rope, compute.device)

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], sampling: SamplingConfig | None, stop_ids: Collection[int]
    ) -> list[list[Reply]]:
        self._check(requests)
        self._check_weights()

        def stops(ids: list[int]) -> bool:
            return ids[-1] in stop_ids or self._stop_strings.end(ids)

        replies: list[list[Reply]] = [[] for _ in requests]
        for batch in _batches(requests, self._batch_size, self._padded_length()):
            parts = list(batch.values())
            decoder = self._make_decoder(max(part.max_new_tokens for part in parts))
            decoded = iter(decode(decoder, parts, list(map(self._encode, parts)), self._sampler, sampling, stops))
            for index, part in batch.items():
                replies[index] += [next(decoded) for _ in part.seeds]
        self._check_weights()
        return replies

    def add_request(self, name: int, request: TurnRequest) -> None:
        self._check([request])
        has_static_rope = len(request.prompt_ids) + request.max_new_tokens <= self._rope.static_length
        queue = self._batcher if has_static_rope and self._can_batch else self._serial
        queue.add(name, Turn(request, self._stop_strings, self._encode))

    def abort_request(self, name: int) -> None:
        self._batcher.abort(name)
        self._serial.abort(name)

    @torch.inference_mode()
    def step(self) -> dict[int, Reply]:
        return self._batcher.step(self._versions.root) | self._serial.step()

    def keep_weights(self, name: int) -> None:
        assert not self._lender, "weights in the trainer's memory can't be kept"
        self._versions.keep(name)

    def use_weights(self, name: int) -> None:
        self._encode.clear_cache()
        self._versions.use(name)

    def drop_weights(self, name: int) -> None:
        self._versions.drop(name)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._replace_weights(self._runner.load, tensors)
        self._lender = None

    def open_routes(self, routes: Sequence[Route]) -> None:
        (route,) = routes
        self._receiver = open_route(route, self._compute.device)

    def receive_weights(self, version: str) -> None:
        with closing(self._receiver.receive(version)) as tensors:
            if self._borrower and isinstance(self._receiver, SharedMemoryReceiver):
                self._lender = self._receiver
                self._replace_weights(self._borrower.borrow, tensors)
            else:
                self.load_weights(tensors)

    def has_lost_weights(self) -> bool:
        return bool(self._lender and not self._lender.is_unchanged())

    def sleep(self) -> None:
        self._versions.clear()
        self._cache.free_memory()
        self._place(on_device=False)
        release_cached_memory(self._compute.device)

    def wake(self, *, with_cache: bool) -> None:
        self._place(on_device=True)

    def describe(self) -> dict[str, str]:
        # On a GPU, the kernels of norms and products depend on the batch. A plain model's requests are never in one.
        invariant = self._compute.device.type == "cpu" or bool(self._plain_model and self._compute.deterministic)
        return self._compute.describe() | {"batch_invariant": str(invariant)}

    @cached_property
    def _can_batch(self) -> bool:
        with torch.inference_mode():
            return not self._plain_model and (
                not self._kernels or self._kernels.covers(self._runner, self._compute.dtype)
            )

    @torch.no_grad()
    def _replace_weights(self, take: Callable[[Weights], None], tensors: Weights) -> None:
        self._encode.clear_cache()
        self._versions.replace()
        take(tensors)

    def _check_weights(self) -> None:
        if self.has_lost_weights():
            raise DataLost("the trainer has changed the weights in its shared memory")

    def _check(self, requests: Sequence[Request | TurnRequest]) -> None:
        check_requests(requests)
        if not self._tower and any(request.images for request in requests):
            raise ValueError("A request has images, but policy.vision.enabled is not true.")

    def _padded_length(self) -> int:
        """The most tokens, replies included, that a batch with prompts of several lengths may be padded to."""
        if not self._plain_model:
            return sys.maxsize
        if not self._pads:
            return 0
        # Some models have a table of masks or biases for this many tokens, and padding counts there.
        config = self._plain_model.config.get_text_config()
        sizes = (getattr(config, name, None) or sys.maxsize for name in ("max_position_embeddings", "max_seq_len"))
        return min(self._rope.static_length, *sizes)

    def _make_decoder(self, max_new_tokens: int) -> Decoder:
        if self._plain_model:
            return (PaddedDecoder if self._pads else PlainDecoder)(self._plain_model, self._tower)
        return SharedPrefixDecoder(self._runner, self._compute.device, self._compute.dtype, max_new_tokens)

    def _place(self, on_device: bool) -> None:
        trained, frozen = self._runner.weights()
        self._trained.place(trained, on_device)
        self._frozen.place(frozen, on_device)


def _batches(requests: Sequence[Request], size: int, padded_length: int) -> Iterator[dict[int, Request]]:
    """Requests by index, at most `size` replies at a time. Only a request larger than that is split."""
    batch: dict[int, Request] = {}
    rows = shortest = new_tokens = 0
    for index, request in sorted(enumerate(requests), key=lambda item: len(item[1].prompt_ids)):
        length = len(request.prompt_ids)
        for start in range(0, len(request.seeds), size):
            seeds = request.seeds[start : start + size]
            fits = length == shortest or length + max(new_tokens, request.max_new_tokens) <= padded_length
            if batch and (rows + len(seeds) > size or not fits):
                yield batch
                batch = {}
            if not batch:
                rows, shortest, new_tokens = 0, length, 0
            batch[index] = replace(request, seeds=seeds)
            rows, new_tokens = rows + len(seeds), max(new_tokens, request.max_new_tokens)
    if batch:
        yield batch
