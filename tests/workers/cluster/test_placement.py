import random
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from stepwell.configs.loader import load_recipe
from stepwell.configs.operations import ClusterConfig
from stepwell.errors import BadInput, RunFailed
from stepwell.processes.addresses import interface_of, reachable_address
from stepwell.workers.cluster.placement import Slot, count_replicas, plan_request, sort_slots


def recipe(*overrides, cluster=None):
    return load_recipe("quickstart", overrides).model_copy(update={"cluster": ClusterConfig(**cluster or {})})


@pytest.mark.parametrize("per_node", [1, 3, 8, 12, 16, 72])
def test_256_scrambled_bundles_are_sorted_by_node_and_gpu_number(per_node):
    rng = random.Random(per_node)
    names = [rng.randbytes(4).hex() for _ in range(256)]
    slots = [
        Slot(names[i // per_node], str(i % per_node), bundle) for bundle, i in enumerate(rng.sample(range(256), 256))
    ]
    ranked = sort_slots(slots)
    nodes = list(dict.fromkeys(slot.node for slot in ranked))
    assert [(nodes.index(slot.node), int(slot.gpu)) for slot in ranked] == [divmod(r, per_node) for r in range(256)]


@pytest.mark.parametrize(
    ("trainers", "generators", "cluster", "existing", "per_node", "first_generator"),
    [
        (1, 1, {}, [1], (1,), 0),
        (1, 1, {}, [8], (2,), 1),
        (8, 8, {}, [8], (8,), 0),
        (8, 4, {}, [8, 8, 8], (8, 4), 8),
        (8, 1, {}, [8, 4, 0], (8,), 7),
        (4, 2, {"gpus_per_node": 2}, [8, 8, 8], (2, 2, 2), 4),
        (16, 8, {"num_nodes": 2, "gpus_per_node": 8}, [], (8, 8), 8),
        (2, 1, {}, [0], (2,), 1),
        (1, 1, {}, [0, 0, 0], (1, 1), 1),
        (4, 1, {"num_nodes": 2, "gpus_per_node": 0}, [8, 8], (2, 2), 3),
    ],
)
def test_generators_get_slots_of_their_own_where_there_is_room(
    trainers, generators, cluster, existing, per_node, first_generator
):
    request = plan_request({"trainer": trainers, "generator": generators}, recipe(cluster=cluster), existing)
    assert (request.per_node, request.slot_of("generator", 0)) == (per_node, first_generator)
    assert request.fits(existing) == bool(existing)


def test_async_never_shares_a_gpu_and_a_generator_s_gpus_are_neighbours_on_one_node():
    sizes, wide = (
        {"trainer": 4, "generator": 2},
        "policy.generation={backend: vllm, vllm_cfg: {tensor_parallel_size: 2}}",
    )
    assert plan_request(sizes, recipe(), [4]).shares_gpus
    assert plan_request(sizes, recipe("policy.generation.colocated.enabled=true"), [8]).per_node == (4,)
    assert not plan_request(sizes, recipe("grpo.async_grpo.enabled=true"), [4]).fits([4])
    request = plan_request(sizes, recipe(wide), [8])
    assert [request.slot_of("generator", rank) for rank in (0, 1)] == [4, 6] and not request.shares_gpus
    with pytest.raises(BadInput, match="must be on one node"):
        plan_request(sizes, recipe(wide), [5, 5])


WIDE = "policy.generation={backend: vllm, vllm_cfg: {tensor_parallel_size: 2}}"


@pytest.mark.parametrize(
    ("ranks", "overrides", "existing", "is_private", "replicas", "per_node"),
    [
        (1, [], [0], True, 1, (1,)),
        (1, ["cluster.gpus_per_node=0"], [8], True, 1, (1,)),
        (1, [], [1], True, 1, (1,)),
        (1, [], [8], True, 7, (8,)),
        (8, [], [8], True, 8, (8,)),
        (1, ["policy.generation.replicas=2"], [8], True, 2, (3,)),
        (1, ["grpo.num_prompts_per_step=3"], [8], True, 3, (4,)),
        (1, ["cluster.gpus_per_node=4"], [8], True, 3, (4,)),
        (1, ["cluster.gpus_per_node=4"], [2], True, 1, (1,)),
        (4, ["policy.generation.colocated.enabled=true"], [8], True, 4, (4,)),
        (2, ["grpo.async_grpo.enabled=true"], [8], True, 6, (8,)),
        (8, ["grpo.async_grpo.enabled=true"], [8], True, 1, (8, 1)),
        (1, [WIDE], [8], True, 3, (7,)),
        (7, [WIDE], [8], True, 3, (8,)),
        (1, [WIDE], [2], True, 1, (2,)),
        (0, [], [8], True, 8, (8,)),
        (0, ["policy.generation.colocated.enabled=true"], [8], True, 8, (8,)),
        # A joined cluster is filled only as far as the recipe says that it is this run's.
        (1, [], [8, 8, 8], False, 1, (2,)),
        (0, [], [8, 8, 8], False, 1, (1,)),
        (8, [], [8, 8, 8], False, 8, (8, 8)),
        (1, ["cluster.gpus_per_node=8"], [8, 8, 8], False, 7, (8,)),
        (1, ["cluster.num_nodes=2"], [8, 8, 8], False, 15, (8, 8)),
        (1, ["cluster={num_nodes: 2, gpus_per_node: 8}"], [0], False, 15, (8, 8)),
        (16, ["cluster.gpus_per_node=8"], [], False, 16, (8, 8)),
        (1, [WIDE, "cluster.num_nodes=2"], [8, 8], False, 7, (8, 8)),
    ],
)
def test_replicas_fill_the_gpus_that_the_run_may_use(ranks, overrides, existing, is_private, replicas, per_node):
    asked = load_recipe(
        "quickstart", [f"policy.parallel.data={ranks or 1}", "grpo.num_prompts_per_step=32", *overrides]
    )
    assert count_replicas(asked, existing, with_trainer=ranks > 0, is_private=is_private) == replicas
    assert plan_request({"trainer": ranks, "generator": replicas}, asked, existing).per_node == per_node


def test_a_request_for_more_gpus_than_exist_does_not_fit():
    request = plan_request({"trainer": 2, "generator": 1}, recipe(), [1])
    assert not request.fits([1]) and str(request) == "2 nodes with 1 GPU, for 2 trainers and 1 generator"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["policy.parallel.data=16", "cluster.num_nodes=1", "cluster.gpus_per_node=8"], "too few GPUs for 16 trainer"),
        (["cluster.num_nodes=2", "cluster.gpus_per_node=8"], "would leave one idle"),
        (["policy.parallel.sequence=true"], "`tensor` above 1"),
        (["policy.generation.replicas=5"], "more than there are prompts"),
        (["grpo.async_grpo.enabled=true", "cluster={num_nodes: 1, gpus_per_node: 1}"], "can't share one under grpo"),
        (["grpo.async_grpo.enabled=true", "policy.generation.colocated.enabled=true"], "contradicts"),
        (["policy.lora.dim=4"], "`dim` has no effect"),
    ],
)
def test_settings_that_could_not_be_honoured_are_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        load_recipe("quickstart", overrides)


def having(**interfaces):
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=at)] for name, at in interfaces.items()}
    stats = dict.fromkeys(interfaces, SimpleNamespace(isup=True))
    return mock.patch.multiple("psutil", net_if_addrs=lambda: addresses, net_if_stats=lambda: stats)


def test_ranks_on_several_nodes_never_meet_at_a_loopback_or_link_local_address():
    with having(lo="127.0.0.1", usb0="169.254.3.1", eth0="10.0.0.5", ib0="10.1.0.5"):
        assert [reachable_address(at) for at in ("127.0.1.1", "169.254.3.1", "fe80::1")] == ["10.0.0.5"] * 3
        assert (reachable_address("10.1.0.5"), interface_of("10.1.0.5")) == ("10.1.0.5", "ib0")
    with having(lo="127.0.0.1", usb0="169.254.3.1"), pytest.raises(RunFailed, match="--node-ip-address"):
        reachable_address("127.0.0.1")
