"""The vLLM generator."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepwell.configs.policy import PolicyConfig, SamplingConfig
from stepwell.errors import RunFailed
from stepwell.workers.models.compute import configure
from stepwell.workers.rollout.checks import NOT_FINITE, check_requests
from stepwell.workers.rollout.protocol import Reply, Request
from stepwell.workers.rollout.stops import StopStrings
from stepwell.workers.rollout.vllm.check import check_sampling, check_vllm
from stepwell.workers.rollout.vllm.engine import start_engine
from stepwell.workers.rollout.vllm.weights import Converter


class VllmGenerator:
    """A `GeneratorBackend`. It needs a process to itself: vLLM patches torch, and takes its default process group.

    It can sleep only with `shares_gpu`. It starts awake.
    """

    def __init__(self, model_dir: Path, policy: PolicyConfig, *, threads: int, shares_gpu: bool = False) -> None:
        check_vllm(model_dir, policy)
        self._ranks = policy.generation.vllm_cfg.tensor_parallel_size
        self._compute = compute = configure(policy, max(1, threads // self._ranks))
        self._stop_strings = StopStrings(model_dir, policy.generation.stop_strings)
        # Ranks in other processes get their weights through main memory.
        device = compute.device if self._ranks == 1 else torch.device("cpu")
        self._converter = Converter(model_dir, policy, device, compute.dtype)
        self._can_sleep = shares_gpu and compute.device.type == "cuda"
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
        if "weights" in self._asleep:
            raise RuntimeError("The generator is asleep.")
        self._llm.collective_rpc("begin_update")
        for bucket in self._converter.buckets(tensors):
            self._llm.collective_rpc("load_bucket", args=(bucket,))
        if error_text := next(filter(None, self._llm.collective_rpc("end_update")), None):
            raise RunFailed(f"The trainer's weights do not cover vLLM's model: {error_text}")
        self._drop_cache()
        torch.cuda.empty_cache()  # the KV cache may be about to wake into the buckets' memory

    def sleep(self) -> None:
        if self._can_sleep and "weights" not in self._asleep:
            self._llm.sleep(level=1)
            self._asleep = ["weights", "kv_cache"]

    def wake(self, *, with_cache: bool) -> None:
        for part in ("weights", "kv_cache") if with_cache else ("weights",):
            if part in self._asleep:
                self._llm.wake_up([part])
                self._asleep.remove(part)

    def describe(self) -> dict[str, str]:
        return self._compute.describe() | {"vllm": version("vllm"), "tensor_parallel_size": str(self._ranks)}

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
