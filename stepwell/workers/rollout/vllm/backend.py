"""The vLLM generator."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from stepwell.configs.policy import PolicyConfig, SamplingConfig
from stepwell.errors import RunFailed, StepwellError
from stepwell.workers.models.compute import configure
from stepwell.workers.models.vision import placeholder_ids
from stepwell.workers.rollout.checks import NOT_FINITE, check_requests
from stepwell.workers.rollout.protocol import Reply, Request, TurnRequest
from stepwell.workers.rollout.stops import StopStrings
from stepwell.workers.rollout.vllm.check import check_sampling, check_vllm
from stepwell.workers.rollout.vllm.decoding import Decoding
from stepwell.workers.rollout.vllm.engine import start_engine
from stepwell.workers.rollout.vllm.images import ImagePrompts
from stepwell.workers.rollout.vllm.invariance import has_invariant_kernels, passes_trial
from stepwell.workers.rollout.vllm.weights import Converter
from stepwell.workers.transfer.routes import Route


class VllmGenerator:
    """A `GeneratorBackend`. It needs a process to itself: vLLM patches torch, and takes its default process group.

    It can sleep only with `can_sleep`. It starts awake. It is batch-invariant only with `serves_episodes`: on a CPU
    that takes slower kernels, which round differently.
    """

    def __init__(
        self,
        model_dir: Path,
        policy: PolicyConfig,
        *,
        threads: int,
        can_sleep: bool = False,
        serves_episodes: bool = False,
    ) -> None:
        check_vllm(model_dir, policy)
        self._ranks = policy.generation.vllm_cfg.tensor_parallel_size
        self._compute = compute = configure(policy, max(1, threads // self._ranks))
        self._model_dir, self._policy = model_dir, policy
        self._can_sleep = can_sleep and compute.device.type == "cuda"
        self._asleep: list[str] = []
        invariant = serves_episodes and compute.deterministic
        self._llm = llm = start_engine(model_dir, policy, compute, can_sleep=self._can_sleep, batch_invariant=invariant)
        self._stream = torch.cuda.current_stream() if compute.device.type == "cuda" and self._ranks == 1 else None
        images, banned = None, list[int]()
        if policy.vision.enabled:
            config = AutoConfig.from_pretrained(model_dir)
            images = ImagePrompts(llm.llm_engine.renderer.get_mm_processor(), config.image_token_id)
            banned = placeholder_ids(config)
        self._decoding = Decoding(
            llm.llm_engine, StopStrings(model_dir, policy.generation.stop_strings), images, banned
        )
        self._is_invariant = (
            invariant and has_invariant_kernels(llm, compute.device) and passes_trial(llm, self._decoding)
        )
        # Each set of weights that is loaded gets a key, under which the ranks hold their one copy of it.
        self._keys = count()
        self._in_use = next(self._keys)
        self._kept: dict[int, int] = {}

    def generate(
        self, requests: Sequence[Request], sampling: SamplingConfig | None, stop_ids: Collection[int]
    ) -> list[list[Reply]]:
        self._check(requests, sampling)
        self._use_engine_stream()
        if self._compute.deterministic:
            self._drop_cache()  # a cached prefix was computed in another batch, and so rounded differently
        # vLLM's own way to ask for several replies gives them consecutive seeds.
        singles = [
            TurnRequest(request.prompt_ids, seed, request.max_new_tokens, sampling, stop_ids, images=request.images)
            for request in requests
            for seed in request.seeds
        ]
        _check_finite(replies := self._decoding.run(singles))
        remaining = iter(replies)
        return [list(islice(remaining, len(request.seeds))) for request in requests]

    def add_request(self, name: int, request: TurnRequest) -> None:
        self._check([Request(request.prompt_ids, [request.seed], request.max_new_tokens)], request.sampling)
        self._decoding.add(name, request)

    def abort_request(self, name: int) -> None:
        self._decoding.abort(name)

    def step(self) -> dict[int, Reply]:
        self._use_engine_stream()
        replies = self._decoding.step()
        _check_finite(replies.values())
        return replies

    def keep_weights(self, name: int) -> None:
        self._check_weights_awake()
        if self._kept.get(name) == self._in_use:
            return
        self.drop_weights(name)
        if self._in_use not in self._kept.values():
            self._on_ranks("save_shard", self._in_use)
        self._kept[name] = self._in_use

    def use_weights(self, name: int) -> None:
        if (key := self._kept[name]) != self._in_use:
            self._drop_cache()
            self._on_ranks("restore_shard", key)
            self._in_use = key

    def drop_weights(self, name: int) -> None:
        key = self._kept.pop(name, None)
        if key is not None and key not in self._kept.values():
            self._on_ranks("drop_shard", key)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        with self._updating():
            for bucket in self._converter.buckets(tensors, by_layer=self._ranks > 1):
                self._on_ranks("load_bucket", bucket)

    def open_routes(self, routes: Sequence[Route]) -> None:
        # Ranks in other processes were started with the interface of the engine's own groups.
        interfaces = {name: value for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME")}
        self._on_ranks("open_route", routes, interfaces, self._model_dir, self._policy)

    def receive_weights(self, version: str) -> None:
        with self._updating():
            self._on_ranks("receive_buckets", version)

    def has_lost_weights(self) -> bool:
        return False

    def sleep(self) -> None:
        for name in list(self._kept):
            self.drop_weights(name)
        if self._can_sleep and "weights" not in self._asleep:
            self._use_engine_stream()
            self._llm.sleep(level=2)  # which drops the weights, where level 1 would copy them to the host
            self._asleep = ["weights", "kv_cache"]

    def wake(self, *, with_cache: bool) -> None:
        for part in ("weights", "kv_cache") if with_cache else ("weights",):
            if part in self._asleep:
                self._on_ranks("release_cached_memory")  # the last update's buckets, say
                self._llm.wake_up([part])
                self._asleep.remove(part)

    def describe(self) -> dict[str, str]:
        return self._compute.describe() | {
            "vllm": version("vllm"),
            "tensor_parallel_size": str(self._ranks),
            "batch_invariant": str(self._is_invariant),
        }

    @cached_property
    def _converter(self) -> Converter:
        # Ranks in other processes get what `load_weights` is given through main memory.
        device = self._compute.device if self._ranks == 1 else torch.device("cpu")
        return Converter(self._model_dir, self._policy, device, self._compute.dtype)

    @contextmanager
    def _updating(self) -> Iterator[None]:
        self._check_weights_awake()
        self._in_use = next(self._keys)
        self._on_ranks("begin_update")
        yield
        self._on_ranks("end_update")
        self._drop_cache()

    def _check(self, requests: Sequence[Request], sampling: SamplingConfig | None) -> None:
        check_requests(requests)
        if self._asleep:
            raise RuntimeError("The generator is asleep.")
        if sampling:
            check_sampling(sampling)

    def _check_weights_awake(self) -> None:
        if "weights" in self._asleep:
            raise RuntimeError("The generator is asleep.")

    def _use_engine_stream(self) -> None:
        """CUDA's current stream is per thread, and vLLM's runner waits only for the one that it started on."""
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)

    def _on_ranks(self, method: str, *args: Any) -> None:
        self._use_engine_stream()
        by_rank: list[list[StepwellError] | None] = self._llm.collective_rpc(method, args=args)
        if errors := next(filter(None, by_rank), None):
            raise errors[0]

    def _drop_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not drop its prefix cache.")
        if self._policy.vision.enabled:
            self._llm.llm_engine.reset_encoder_cache()


def _check_finite(replies: Iterable[Reply]) -> None:
    if not all(math.isfinite(logprob) for reply in replies for logprob in reply.logprobs):
        raise RunFailed(NOT_FINITE)
