"""The generator worker. It writes groups of single replies to the data plane, or serves the turns of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial

import numpy as np
import torch

from stepwell.configs.policy import SamplingConfig
from stepwell.dataplane.meta import Columns, KVBatchMeta, SampleKey
from stepwell.dataplane.weights import Version, pull_weights
from stepwell.environments.datasets import Dataset
from stepwell.environments.images.markers import image_names
from stepwell.environments.images.store import ImageStore
from stepwell.environments.prompts import Prompter
from stepwell.environments.rows import Row
from stepwell.environments.sources import Split
from stepwell.errors import Gone
from stepwell.records.journal import Journal
from stepwell.startup import keep_freed_memory
from stepwell.workers.actors.base import GpuWorker, WorkerSetup
from stepwell.workers.actors.images import files_of, image_columns
from stepwell.workers.actors.messages import Resident
from stepwell.workers.models.source import model_folder
from stepwell.workers.rollout.backends import build_generator
from stepwell.workers.rollout.groups import GroupRequest
from stepwell.workers.rollout.opening import Opening, open_conversation
from stepwell.workers.rollout.protocol import Reply, Request
from stepwell.workers.rollout.serving.address import GeneratorAddress
from stepwell.workers.rollout.serving.one_thread import on_one_thread
from stepwell.workers.rollout.serving.scheduler import Scheduler
from stepwell.workers.rollout.serving.server import GeneratorServer
from stepwell.workers.rollout.serving.versions import HeldVersions
from stepwell.workers.training.process_group import use_interface_of
from stepwell.workers.training.tensors import from_raw
from stepwell.workers.transfer.routes import Route


class GeneratorWorker(GpuWorker):
    def __init__(self, setup: WorkerSetup) -> None:
        super().__init__(setup)
        folder, self._policy = model_folder(setup.inputs.model), setup.recipe.policy
        serves = setup.recipe.env.has_episodes
        has_trainer = Journal(setup.run_folder).is_a_run()  # an evaluation's folder is not one
        build = partial(
            build_generator,
            folder,
            self._policy,
            threads=self.threads,
            can_sleep=setup.offloads,
            serves_episodes=serves,
            awaits_weights=has_trainer,
        )
        is_torch_on_cpu = self._policy.generation.backend == "transformers" and not torch.cuda.is_available()
        self.backend = on_one_thread(build) if serves and is_torch_on_cpu else build()
        if is_torch_on_cpu:
            keep_freed_memory()
        self._prompter = Prompter(folder, self._policy.tokenizer, today=setup.inputs.date, vision=self._policy.vision)
        self._stop_ids = self._prompter.end_ids | set(self._policy.generation.stop_token_ids)
        self._datasets = {split: Dataset(Journal(setup.run_folder).data, split) for split in setup.inputs.data}
        self._images = ImageStore(Journal(setup.run_folder).data)
        self._versions = HeldVersions(self.backend, Version.as_loaded(setup.inputs.model.revision))
        if has_trainer:
            self._versions.clear()
        self._scheduler = Scheduler(self.backend, self._versions)
        if setup.offloads:
            self.keep_on_gpu("nothing")

    def describe(self) -> dict[str, str]:
        return self.backend.describe()

    def versions(self) -> set[Version]:
        self._forget_lost_version()
        return self._versions.all()

    def adopt(self, version: Version, keep_from: int | None) -> bool:
        """Takes the version if it already holds those very weights, as after a step with no signal.

        Batches under way need the versions from `keep_from` on, so the next load keeps those.
        """
        self._forget_lost_version()
        return self._scheduler.adopt(version, keep_from)

    def keep_on_gpu(self, resident: Resident) -> None:
        with self._scheduler.paused():
            self._scheduler.has_cache = resident == "all"
            if resident == "nothing":
                self._versions.clear()
                self.backend.sleep()
            else:
                self.backend.wake(with_cache=resident == "all")

    def pull(self, version: Version, prefix: str) -> None:
        tensors = ((raw.name, from_raw(raw)) for raw in pull_weights(self.client, prefix, version))
        self._load(version, partial(self.backend.load_weights, tensors))

    def open_routes(self, routes: Sequence[Route]) -> None:
        use_interface_of(self.address)
        with self._scheduler.paused():
            self.backend.open_routes(routes)

    def receive(self, version: Version) -> None:
        self._load(version, partial(self.backend.receive_weights, repr(version)))

    def serve(self) -> GeneratorAddress:
        """From now on it decodes the requests of episodes, also between the driver's calls."""
        return self._server.address

    def check_health(self) -> None:
        if self._scheduler.error:
            raise self._scheduler.error
        if self._scheduler.stalled_s() > (limit_s := self.setup.recipe.recovery.deadlines.generator):
            raise Gone(f"hung: no token within recovery.deadlines.generator ({limit_s:g} s)")

    def generate(
        self,
        version: Version,
        split: Split,
        requests: Sequence[GroupRequest],
        sampling: SamplingConfig | None,
        prefix: str,
    ) -> KVBatchMeta:
        """A group of single replies for each request, decoded as one batch. No `sampling` means greedy."""
        self._versions.use(version)
        recipe, info = self.setup.recipe, self.setup.inputs.data[split]
        rows = self._datasets[split].take(request.row for request in requests)
        openings = [
            open_conversation(self._prompter, recipe, row, row.prompt, f"{info.source_of(row)}, line {row.line}")
            for row in rows
        ]
        limit, longest = self._policy.max_total_sequence_length, self._policy.generation.max_new_tokens
        images = [
            image_columns(self._images, [image_names(row.prompt)]) if self._policy.vision.enabled else {}
            for row in rows
        ]
        asked = [
            Request(opening.ids, request.seeds, min(longest, limit - len(opening.ids)), files_of(columns))
            for opening, request, columns in zip(openings, requests, images, strict=True)
        ]
        groups = self.backend.generate(asked, sampling, self._stop_ids)
        prefixes = [f"{prefix}/{request.group}" for request in requests]
        written = [
            {**text, **own} for text, own in zip(map(self._columns, rows, openings, groups), images, strict=True)
        ]
        self.client.write_groups(dict(zip(prefixes, written, strict=True)))
        samples = [(group, i, reply) for group, replies in enumerate(groups) for i, reply in enumerate(replies)]
        return KVBatchMeta(
            keys=(SampleKey(prefixes[group], i) for group, i, _ in samples),
            columns={name: name for name in written[0]},
            prompt_lengths=(len(openings[group].ids) for group, _, _ in samples),
            reply_lengths=(len(reply.ids) for _, _, reply in samples),
            tags={
                "group": [requests[group].group for group, _, _ in samples],
                "dataset": [rows[group].dataset for group, _, _ in samples],
                "finish_reason": [reply.finish_reason for _, _, reply in samples],
            },
        )

    @cached_property
    def _server(self) -> GeneratorServer:
        self._scheduler.start()
        return GeneratorServer(self._scheduler, self.address)

    def _load(self, version: Version, load: Callable[[], None]) -> None:
        with self._scheduler.paused():
            self._forget_lost_version()
            self._versions.load(version, load)

    def _forget_lost_version(self) -> None:
        """Only a generator of single replies reads the trainer's memory, and it holds no other version."""
        if not self.setup.recipe.env.has_episodes and self.backend.has_lost_weights():
            self._versions.clear()

    def _columns(self, row: Row, opening: Opening, replies: list[Reply]) -> Columns:
        # The reply's prefix has no column of its own: all groups must have the same columns, and most have no prefix.
        return {
            "row": [asdict(row) | ({"reply_prefix": opening.reply_prefix} if opening.reply_prefix else {})],
            "prompt": [opening.text],
            "prompt_ids": [np.array(opening.ids, np.int32)],
            "completion": [self._prompter.decode(reply.ids) for reply in replies],
            "completion_ids": [np.array(reply.ids, np.int32) for reply in replies],
            "sampler_logprobs": [np.array(reply.logprobs, np.float32) for reply in replies],
        }
