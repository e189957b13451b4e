"""Places workers on Ray nodes with fake GPUs, and prints what came of it. Run it where only loopback exists."""

import json
import os
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from stepwell.configs.loader import load_recipe
from stepwell.errors import RunFailed
from stepwell.workers.cluster.ray_placement import find_hardware
from stepwell.workers.cluster.ray_runtime import RayRuntime

cluster = Cluster()
for gpus in ("10,2,9", "7,11,3"):  # Ray hands them to bundles in this order
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    cluster.add_node(num_cpus=0, num_gpus=3, object_store_memory=10**8, include_dashboard=False)
del os.environ["CUDA_VISIBLE_DEVICES"]
ray.init(cluster.address, log_to_driver=False)


def place(trainers, *overrides):
    recipe = load_recipe("quickstart", [f"policy.parallel.data={trainers}", *overrides])
    return RayRuntime(Path(sys.argv[1]), recipe, {"trainer": trainers, "generator": 1}, is_private=False)


def whereabouts():
    return ray.get_runtime_context().get_node_id(), int(os.environ["CUDA_VISIBLE_DEVICES"])


hardware = find_hardware(load_recipe("quickstart"), is_private=False)
report = {"node_gpus": hardware.node_gpus, "gpu_bytes": hardware.gpu_bytes}
try:
    place(8, "recovery.deadlines.placement=1", "cluster.gpus_per_node=4")
except RunFailed as error:
    report["refusal"] = str(error)
runtime = place(4)
actors = [runtime.spawn("trainer", rank) for rank in range(4)] + [runtime.spawn("generator", 0)]
calls = [actor.handle.__ray_call__.remote(lambda _: whereabouts()) for actor in actors]
report["places"] = ray.get(calls)
print(json.dumps(report))
cluster.shutdown()
