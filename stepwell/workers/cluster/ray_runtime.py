"""Hosts workers in Ray actors. Ray restarts nothing, and the actors die with their driver."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError

from stepwell.configs.recipe import Recipe
from stepwell.errors import Gone
from stepwell.startup import collect_garbage_less_often, tune_torch
from stepwell.workers.cluster.ray_forks import ForkServers
from stepwell.workers.cluster.ray_gcs import ask_gcs, connection, despite_lost_clusters
from stepwell.workers.cluster.ray_placement import RayPlacement, live_nodes, run_on_node
from stepwell.workers.cluster.ray_private import Beat, Heartbeat, as_future
from stepwell.workers.cluster.ray_store import RayShards
from stepwell.workers.cluster.roles import RoleName, log_name
from stepwell.workers.cluster.runtime import ClusterLost, Host, Node, Outcome, Unanswered

_MAX_UNHEARD = 120
"""The fleet listens once a second. A user's cluster may take any time to set up an actor's environment."""


class RayHost(Host):
    def __init__(self, log: Path, heartbeat: Heartbeat, gpus: Sequence[str]) -> None:
        super().__init__()
        collect_garbage_less_often()
        # Ray would show a worker without a GPU all of them, and a replica that spans several only its first.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        tune_torch()
        with suppress(OSError), log.open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        heartbeat.start()


def _end_process(pid: int, created: float) -> None:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == created:
            process.kill()


class RayActor:
    """Once its cluster is lost, it answers everything with `Gone`."""

    def __init__(self, log: Path, node: str, gpus: Sequence[str], options: dict[str, Any]) -> None:
        self._heartbeat, self._node, self._connection = Heartbeat(), node, connection()
        self._unheard = 0
        actor_class: Any = ray.remote(RayHost)
        actor_class = actor_class.options(num_cpus=0, max_restarts=0, **options)
        with suppress(ClusterLost):
            self.handle = ask_gcs(actor_class.remote, log, self._heartbeat, gpus)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._connection.lost:
            (call := Future[Any]()).set_exception(RayError())
            return call
        return as_future(self.handle.call.remote(method, args, kwargs))

    def outcome(self, call: Future[Any]) -> Outcome:
        try:
            outcome: Outcome = call.result()
        except OutOfMemoryError:
            return Outcome(None, Gone("was killed because its node ran out of memory"), {})
        except RayError as error:
            has_died = not isinstance(error, ActorUnavailableError)
            return Outcome(None, self._loss_of_node() or (Gone("died") if has_died else Unanswered()), {})
        return outcome

    def heartbeat(self) -> Beat | None:
        beat = None
        with suppress(ClusterLost):
            beat = None if self._connection.lost else ask_gcs(self._heartbeat.read)
        if beat is None and (loss := self._loss_of_node()):  # otherwise the actor would wait for ever to be scheduled
            raise loss
        self._unheard += beat is None
        if self._connection.is_private and self._unheard > _MAX_UNHEARD:
            raise Gone("hung before its first heartbeat")
        return beat

    def kill(self, *, by_force: bool) -> None:
        if not by_force:
            self._connection.give_up_if_down()
        if self._connection.lost:  # a lost cluster's actors end with it
            return
        with suppress(ClusterLost):
            beat = ask_gcs(self._heartbeat.read)
            ask_gcs(ray.kill, self.handle)
            ask_gcs(self._heartbeat.delete)
            if beat and by_force:  # Ray only asks the process to exit, which a frozen one can't
                if self._node == ray.get_runtime_context().get_node_id():
                    _end_process(beat.pid, beat.created)
                elif self._node in live_nodes():
                    run_on_node(self._node, _end_process, beat.pid, beat.created)

    def _loss_of_node(self) -> Gone | None:
        with suppress(ClusterLost):
            if not self._connection.lost:
                return None if self._node in live_nodes() else Gone("lost its node")
        return Gone(f"was lost when {self._connection.lost}")


class RayRuntime:
    def __init__(self, logs: Path, recipe: Recipe, sizes: Mapping[RoleName, int], *, is_private: bool) -> None:
        self._logs, self._deadlines, self._is_private = logs, recipe.recovery.deadlines, is_private
        self._place = partial(RayPlacement, recipe, sizes, is_private=is_private)
        despite_lost_clusters(self._reserve, self._deadlines.placement)
        self.request = self._placement.request

    def spawn(self, role: RoleName, rank: int) -> RayActor:
        node, options = self._placement.slot_of(role, rank).node, self._placement.options(role, rank)
        if not self._is_private:  # a private cluster's raylet forks all its workers
            options |= self._fork_servers.options(node)
        return RayActor(self._logs / log_name(role, rank), node, self._placement.gpus_of(role, rank), options)

    def node_of(self, role: RoleName, rank: int) -> Node:
        slot = self._placement.slot_of(role, rank)
        return Node(slot.node, self._placement.addresses[slot.node])

    def replace_lost_nodes(self) -> None:
        if self._connection is not connection():  # it was lost again in the middle of a restart
            raise ClusterLost(str(self._connection.lost))
        self._placement.replace_lost_nodes()

    def restart(self) -> None:
        connection().replace(self._deadlines.placement)
        despite_lost_clusters(self._reserve, self._deadlines.placement)

    def store_shards(self, actors: Sequence[RayActor]) -> RayShards:
        return RayShards(actor.handle for actor in actors)

    def close(self) -> None:
        if self._connection is connection():
            self._fork_servers.close()
            self._placement.close()

    def _reserve(self) -> None:
        """On a new cluster, the workers keep the layout that they had."""
        if self._is_private:
            connection().timeout_s = min(connection().timeout_s, self._deadlines.heartbeat)
        self._placement = self._place(request=getattr(self, "request", None))
        self._fork_servers, self._connection = ForkServers(), connection()
