"""A fork server on each node of the user's cluster that a run has workers on."""

import shlex
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stepwell.workers.cluster.fork_server import ForkServerHost
from stepwell.workers.cluster.ray_gcs import ask_gcs
from stepwell.workers.cluster.ray_placement import wait_for_tasks
from stepwell.workers.cluster.ray_private import as_future
from stepwell.workers.cluster.runtime import ClusterLost

_PATIENCE_S = 20


class ForkServers:
    def __init__(self) -> None:
        self._hosts: dict[str, Any] = {}

    def options(self, node: str) -> dict[str, Any]:
        """The Ray options that make an actor on `node` a fork. Without any, it imports the libraries itself."""
        with suppress(ClusterLost):
            for _ in range(2):  # the first host may have died
                call = as_future(self._host(node).python_command.remote())
                if not wait_for_tasks([call], _PATIENCE_S):
                    break
                if not call.exception():
                    return {"runtime_env": {"py_executable": shlex.join(call.result())}}
                del self._hosts[node]
        return {}

    def close(self) -> None:
        with suppress(ClusterLost):
            while self._hosts:
                ask_gcs(ray.kill, self._hosts.popitem()[1])

    def _host(self, node: str) -> Any:
        if node not in self._hosts:
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            host: Any = ray.remote(ForkServerHost).options(num_cpus=0, scheduling_strategy=strategy)
            self._hosts[node] = ask_gcs(host.remote)
        return self._hosts[node]
