"""The vLLM generator."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepwell.configs.policy import PolicyConfig, SamplingConfig
from stepwell.errors import RunFailed, StepwellError
from stepwell.workers.models.compute import configure
from stepwell.workers.rollout.checks import NOT_FINITE, check_requests
from stepwell.workers.rollout.protocol import Reply, Request
from stepwell.workers.rollout.stops import StopStrings
from stepwell.workers.rollout.vllm.check import check_sampling, check_vllm
from stepwell.workers.rollout.vllm.engine import start_engine
from stepwell.workers.rollout.vllm.weights import Converter
from stepwell.workers.transfer.routes import Route


class VllmGenerator:
    """A `GeneratorBackend`. It needs a process to itself: vLLM patches torch, and takes its default process group.

    It can sleep only with `can_sleep`. It starts awake.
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
        self._stop_strings = StopStrings(model_dir, policy.generation.stop_strings)
        self._model_dir, self._policy = model_dir, policy
        self._can_sleep = can_sleep and compute.device.type == "cuda"
        self._asleep: list[str] = []
        self._llm = start_engine(model_dir, policy, compute, can_sleep=self._can_sleep)
        self._names = map(str, count())

    def generate(
        self, requests: Sequence[Request], sampling: SamplingConfig | None, stop_ids: Collection[int]
    ) -> list[list[Reply]]:
        check_requests(requests)
        if self._asleep:
            raise RuntimeError("The generator is asleep.")
        if sampling:
            check_sampling(sampling)
        if self._compute.deterministic:
            self._drop_cache()  # a cached prefix was computed in another batch, and so rounded differently
        # vLLM's own way to ask for several replies gives them consecutive seeds.
        groups = [[self._submit(request, seed, sampling, stop_ids) for seed in request.seeds] for request in requests]
        replies = self._collect([name for group in groups for name in group], stop_ids)
        if not all(math.isfinite(logprob) for reply in replies.values() for logprob in reply.logprobs):
            raise RunFailed(NOT_FINITE)
        return [[replies[name] for name in group] for group in groups]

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

    def sleep(self) -> None:
        if self._can_sleep and "weights" not in self._asleep:
            self._llm.sleep(level=2)  # which drops the weights, where level 1 would copy them to the host
            self._asleep = ["weights", "kv_cache"]

    def wake(self, *, with_cache: bool) -> None:
        for part in ("weights", "kv_cache") if with_cache else ("weights",):
            if part in self._asleep:
                self._on_ranks("release_cached_memory")  # the last update's buckets, say
                self._llm.wake_up([part])
                self._asleep.remove(part)

    def describe(self) -> dict[str, str]:
        return self._compute.describe() | {"vllm": version("vllm"), "tensor_parallel_size": str(self._ranks)}

    @cached_property
    def _converter(self) -> Converter:
        # Ranks in other processes get what `load_weights` is given through main memory.
        device = self._compute.device if self._ranks == 1 else torch.device("cpu")
        return Converter(self._model_dir, self._policy, device, self._compute.dtype)

    @contextmanager
    def _updating(self) -> Iterator[None]:
        if "weights" in self._asleep:
            raise RuntimeError("The generator is asleep.")
        self._on_ranks("begin_update")
        yield
        self._on_ranks("end_update")
        self._drop_cache()

    def _on_ranks(self, method: str, *args: Any) -> None:
        by_rank: list[list[StepwellError] | None] = self._llm.collective_rpc(method, args=args)
        if errors := next(filter(None, by_rank), None):
            raise errors[0]

    def _drop_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not drop its prefix cache.")

    def _submit(self, request: Request, seed: int, sampling: SamplingConfig | None, stop_ids: Collection[int]) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        distribution: dict[str, Any] = {"temperature": 0}
        if sampling:
            distribution = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or 0}
        parameters = SamplingParams(
            **distribution,
            seed=int(seed),
            max_tokens=request.max_new_tokens,
            stop_token_ids=sorted(stop_ids),
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if self._stop_strings.strings else RequestOutputKind.FINAL_ONLY,
        )
        name = next(self._names)
        self._llm.llm_engine.add_request(name, {"prompt_token_ids": list(map(int, request.prompt_ids))}, parameters)
        return name

    def _collect(self, names: Sequence[str], stop_ids: Collection[int]) -> dict[str, Reply]:
        engine: Any = self._llm.llm_engine
        replies = {name: Reply([], [], "length") for name in names}
        while engine.has_unfinished_requests():
            for result in engine.step():
                name, output = result.request_id, result.outputs[0]
                if output.finish_reason not in (None, "stop", "length"):
                    raise RuntimeError(f"vLLM ended a reply with the reason {output.finish_reason!r}.")
                reply = replies[name]
                for token, logprobs in zip(output.token_ids, output.logprobs or (), strict=True):
                    reply.ids.append(token)
                    reply.logprobs.append(logprobs[token].logprob)
                    if token in stop_ids or self._stop_strings.end(reply.ids):
                        replies[name] = replace(reply, finish_reason="stop")
                        if not result.finished:
                            engine.abort_request([name])
                        break
        return replies
