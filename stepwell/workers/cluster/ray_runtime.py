"""Hosts workers in Ray actors. Ray restarts nothing, and the actors die with their driver."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError

from stepwell.configs.recipe import Recipe
from stepwell.errors import Gone
from stepwell.startup import collect_garbage_less_often
from stepwell.workers.cluster.ray_gcs import ClusterLost, ask_gcs
from stepwell.workers.cluster.ray_placement import RayPlacement, live_nodes, run_on_node
from stepwell.workers.cluster.ray_private import Beat, Heartbeat, as_future
from stepwell.workers.cluster.ray_store import RayShards
from stepwell.workers.cluster.roles import RoleName, log_name
from stepwell.workers.cluster.runtime import Host, Node, Outcome, Unanswered


class RayHost(Host):
    def __init__(self, log: Path, heartbeat: Heartbeat, gpus: Sequence[str]) -> None:
        super().__init__()
        collect_garbage_less_often()
        # Ray would show a worker without a GPU all of them, and a replica that spans several only its first.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        # torch reads this on import. Huge pages spare its large CPU tensors most of their page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        # oneDNN keeps a compiled kernel for each shape, and packed rows have a new length every time.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
        with suppress(OSError), log.open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        heartbeat.start()


def _end_process(pid: int, created: float) -> None:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == created:
            process.kill()


class RayActor:
    def __init__(self, log: Path, node: str, gpus: Sequence[str], options: dict[str, Any]) -> None:
        self._heartbeat, self._node = Heartbeat(), node
        actor_class: Any = ray.remote(RayHost)
        actor_class = actor_class.options(num_cpus=0, max_restarts=0, **options)
        self.handle = ask_gcs(actor_class.remote, log, self._heartbeat, gpus)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return as_future(self.handle.call.remote(method, args, kwargs))

    def outcome(self, call: Future[Any]) -> Outcome:
        try:
            outcome: Outcome = call.result()
        except ActorUnavailableError:
            return Outcome(None, Unanswered(), {})
        except OutOfMemoryError:
            return Outcome(None, Gone("was killed because its node ran out of memory"), {})
        except RayError:
            return Outcome(None, Gone("died" if self._node in live_nodes() else "lost its node"), {})
        return outcome

    def heartbeat(self) -> Beat | None:
        beat = ask_gcs(self._heartbeat.read)
        if beat is None and self._node not in live_nodes():  # otherwise the actor would wait for ever to be scheduled
            raise Gone("lost its node")
        return beat

    def kill(self, *, by_force: bool) -> None:
        with suppress(ClusterLost):  # a lost cluster's actors end with it
            beat = ask_gcs(self._heartbeat.read)
            ask_gcs(ray.kill, self.handle)
            ask_gcs(self._heartbeat.delete)
            if beat and by_force:  # Ray only asks the process to exit, which a frozen one can't
                if self._node == ray.get_runtime_context().get_node_id():
                    _end_process(beat.pid, beat.created)
                elif self._node in live_nodes():
                    run_on_node(self._node, _end_process, beat.pid, beat.created)


class RayRuntime:
    def __init__(self, logs: Path, recipe: Recipe, sizes: Mapping[RoleName, int], *, is_private: bool) -> None:
        self._logs, self._placement = logs, RayPlacement(recipe, sizes, is_private=is_private)
        self.request = self._placement.request

    def spawn(self, role: RoleName, rank: int) -> RayActor:
        node = self._placement.slot_of(role, rank).node
        return RayActor(
            self._logs / log_name(role, rank),
            node,
            self._placement.gpus_of(role, rank),
            self._placement.options(role, rank),
        )

    def node_of(self, role: RoleName, rank: int) -> Node:
        node = self._placement.slot_of(role, rank).node
        return Node(node, _address_of(node))

    def replace_lost_nodes(self) -> None:
        self._placement.replace_lost_nodes()

    def store_shards(self, actors: Sequence[RayActor]) -> RayShards:
        return RayShards(actor.handle for actor in actors)

    def close(self) -> None:
        self._placement.close()


@cache
def _address_of(node: str) -> str:
    return str(next(each["NodeManagerAddress"] for each in ask_gcs(ray.nodes) if each["NodeID"] == node))
