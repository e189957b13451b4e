"""Starting and replacing workers, with actors that only note what they are asked."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from stepwell.configs.loader import load_recipe
from stepwell.errors import Gone, WorkerLost
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.cluster.fleet import Fleet
from stepwell.workers.cluster.placement import Request
from stepwell.workers.cluster.runtime import Node, Outcome


class Actor:
    def __init__(self, dies_in=None):
        self.dies_in, self.asked = dies_in, []

    def submit(self, method, *args):
        self.asked.append(args[0].partition(":")[2] if method == "run" else method)
        result = args[1] if method == "run" else 1
        (call := Future()).set_result(Outcome(result, Gone("died") if method == self.dies_in else None, {}))
        return call

    def outcome(self, call):
        return call.result()

    def kill(self, *, by_force):
        pass


def test_when_one_engine_dies_as_all_start_only_it_is_built_again_and_on_its_own_node_s_interface():
    actors, sizes = [Actor(), Actor("start"), Actor()], {"generator": 2}
    unused = iter(actors)
    runtime = SimpleNamespace(
        request=Request((1, 1), True, sizes),
        spawn=lambda role, rank: next(unused),
        node_of=lambda role, rank: Node(f"node {rank}", f"127.0.0.{rank + 1}"),
        replace_lost_nodes=lambda: None,
    )
    recipe = load_recipe("quickstart", ["policy.generation.backend=vllm"])
    fleet = Fleet(runtime, sizes, WorkerSetup(recipe, None, None, 1))
    with pytest.raises(WorkerLost, match="generator of rank 1 died"):
        fleet.revive()
    fleet.revive()
    assert [actor.asked.count("start") for actor in actors] == [1, 1, 1]

    actors[2].dies_in, actors[0].asked = "ping", []
    unused = iter([replacement := Actor()])
    fleet.revive()
    assert replacement.asked == ["load", "reachable_address", "use_interface_of", "start", "ping"]
    assert set(actors[0].asked) == {"ping"}
