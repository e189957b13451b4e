import os
import subprocess
import sys

import pytest

from tests.network import Lan

SCRIPT = """
import ray
from stepwell.configs.operations import Cluster
from stepwell.workers.ray_cluster import RayCluster

for _ in range(2):
    with RayCluster(Cluster()) as cluster:
        cluster.connect()
        print(ray.get(ray.remote(num_cpus=0)(ray.util.get_node_ip_address).remote()), ray.util.get_node_ip_address())
        print(ray.get_runtime_context().runtime_env)
"""


@pytest.mark.slow
def test_a_private_cluster_stays_on_loopback_in_a_program_that_imported_ray_first(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with Lan() as lan:
        host = lan.add_host()
        host.shell("ip route add default dev eth0")  # Ray then takes this host's address for its own
        command = [*host.enter(tmp_path), sys.executable, "-c", SCRIPT]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines() == ["127.0.0.1 127.0.0.1", "{}"] * 2, done.stderr
