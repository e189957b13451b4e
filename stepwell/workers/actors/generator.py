"""The generator worker: rows of a dataset in, groups of replies into the data plane."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from stepwell.configs.policy import SamplingConfig
from stepwell.dataplane.meta import Columns, KVBatchMeta, SampleKey
from stepwell.dataplane.weights import Version, pull_weights
from stepwell.environments.datasets import Dataset
from stepwell.environments.episodes import EnvironmentSpec, Episode
from stepwell.environments.prompts import Prompter
from stepwell.environments.rows import Row
from stepwell.environments.sources import Split
from stepwell.errors import RunFailed
from stepwell.records.journal import Journal
from stepwell.startup import keep_freed_memory
from stepwell.workers.actors.base import GpuWorker, WorkerSetup
from stepwell.workers.actors.messages import GroupRequest, Resident
from stepwell.workers.actors.user_code import with_local_code
from stepwell.workers.models.source import model_folder
from stepwell.workers.rollout.backends import build_generator
from stepwell.workers.rollout.conversation import Conversation, converse
from stepwell.workers.training.process_group import use_interface_of
from stepwell.workers.training.tensors import from_raw
from stepwell.workers.transfer.routes import Route


class GeneratorWorker(GpuWorker):
    def __init__(self, setup: WorkerSetup) -> None:
        super().__init__(setup)
        folder, self._policy = model_folder(setup.inputs.model), setup.recipe.policy
        self.backend = build_generator(folder, self._policy, threads=self.threads, can_sleep=setup.offloads)
        if self._policy.generation.backend == "transformers" and not torch.cuda.is_available():
            keep_freed_memory()
        self._env_spec = EnvironmentSpec(with_local_code(setup.recipe, setup.code).env)
        self._prompter = Prompter(folder, self._policy.tokenizer, self._env_spec.toolbox.schemas, setup.inputs.date)
        self._system_prompts = {each.name: each.system_prompt for each in setup.recipe.data.datasets}
        self._stop_ids = self._prompter.end_ids | set(self._policy.generation.stop_token_ids)
        self._datasets = {split: Dataset(Journal(setup.run_folder).data, split) for split in setup.inputs.data}
        self._version: Version | None = Version.as_loaded(setup.inputs.model.revision)
        if setup.offloads:
            self.keep_on_gpu("nothing")

    def describe(self) -> dict[str, str]:
        return self.backend.describe()

    def version(self) -> Version | None:
        return self._version

    def adopt(self, version: Version) -> bool:
        """Takes the version if it already holds those very weights, as after a step with no signal."""
        if self._version and self._version.fingerprint == version.fingerprint:
            self._version = version
        return self._version == version

    def keep_on_gpu(self, resident: Resident) -> None:
        if resident == "nothing":
            self._version = None
            self.backend.sleep()
        else:
            self.backend.wake(with_cache=resident == "all")

    def pull(self, version: Version, prefix: str) -> None:
        tensors = ((raw.name, from_raw(raw)) for raw in pull_weights(self.client, prefix, version))
        self._load(version, partial(self.backend.load_weights, tensors))

    def open_routes(self, routes: Sequence[Route]) -> None:
        use_interface_of(self.address)
        self.backend.open_routes(routes)

    def receive(self, version: Version) -> None:
        self._load(version, partial(self.backend.receive_weights, repr(version)))

    def generate(
        self,
        version: Version,
        split: Split,
        requests: Sequence[GroupRequest],
        sampling: SamplingConfig | None,
        prefix: str,
    ) -> KVBatchMeta:
        """A group for each request. No `sampling` means greedy."""
        if self._version != version:
            raise RuntimeError(f"the generator holds {self._version}, not {version}")
        rows = self._datasets[split].take(request.row for request in requests)
        texts, groups = zip(
            *(self._begin(row, request, split) for row, request in zip(rows, requests, strict=True)), strict=True
        )
        generate = partial(self.backend.generate, sampling=sampling, stop_ids=self._stop_ids)
        converse(groups, generate, self._prompter, self.setup.recipe)
        prefixes = [f"{prefix}/{request.group}" for request in requests]
        written = [self._columns(*each) for each in zip(rows, texts, groups, strict=True)]
        self.client.write_groups(dict(zip(prefixes, written, strict=True)))
        samples = [(group, i, each) for group, members in enumerate(groups) for i, each in enumerate(members)]
        tags: dict[str, list[object]] = {
            "group": [requests[group].group for group, _, _ in samples],
            "dataset": [rows[group].dataset for group, _, _ in samples],
            "finish_reason": [each.finish_reason for _, _, each in samples],
        }
        if self._env_spec.is_multi_turn:
            tags["generated"] = [sum(each.is_generated) for _, _, each in samples]
            tags["turns"] = [len(each.replies) for _, _, each in samples]
        return KVBatchMeta(
            keys=(SampleKey(prefixes[group], i) for group, i, _ in samples),
            columns={name: name for name in written[0]},
            prompt_lengths=(len(each.prompt_ids) for _, _, each in samples),
            reply_lengths=(len(each.ids) for _, _, each in samples),
            tags=tags,
        )

    def _begin(self, row: Row, request: GroupRequest, split: Split) -> tuple[str, list[Conversation]]:
        """The whole group meets the same environment, or its rewards could not be compared."""
        where = f"{self.setup.inputs.data[split].source_of(row)}, line {row.line}"
        episodes = [Episode(self._env_spec, row, request.seeds[0] % 2**32, where) for _ in request.seeds]
        if any(episode.prompt != episodes[0].prompt for episode in episodes):
            raise RunFailed(f"the environment's reset gave different prompts for {where}. Draw only from its `seed`.")
        prompt, system_prompt = episodes[0].prompt, self._system_prompts[row.dataset]
        text, limit = self._prompter.render(prompt, system_prompt), self._policy.max_total_sequence_length
        if (length := self._prompter.lengths([text], limit)[0]) >= limit:
            raise RunFailed(f"{where}: the prompt has {length} tokens. Raise policy.max_total_sequence_length.")
        (ids,) = self._prompter.encode([text])
        return text, [Conversation(ids, seed, episode) for seed, episode in zip(request.seeds, episodes, strict=True)]

    def _load(self, version: Version, load: Callable[[], None]) -> None:
        if self._version != version:
            self._version = None  # a load that fails halfway leaves a mixture
            load()
            self._version = version

    def _columns(self, row: Row, text: str, group: list[Conversation]) -> Columns:
        # The reply's prefix has no column of its own: all groups must have the same columns, and most have no prefix.
        prefix = self._prompter.reply_prefix(group[0].episode.prompt, self._system_prompts[row.dataset])
        columns: dict[str, Sequence[object]] = {
            "row": [asdict(row) | ({"reply_prefix": prefix} if prefix else {})],
            "prompt": [text],
            "prompt_ids": [np.array(group[0].prompt_ids, np.int32)],
            "completion": ["\n".join(each.replies) for each in group],
            "completion_ids": [np.array(each.ids, np.int32) for each in group],
            "sampler_logprobs": [np.array(each.logprobs, np.float32) for each in group],
        }
        if self._env_spec.is_multi_turn:
            columns["is_generated"] = [np.array(each.is_generated) for each in group]
            columns["turns"] = [each.turns for each in group]
            columns["environment_reward"] = [each.episode.reward for each in group]
        return columns
