import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.network import Lan

SCRIPT = """
import ray
from stepwell.configs.operations import ClusterConfig
from stepwell.workers.cluster.ray_cluster import RayCluster

for _ in range(2):
    with RayCluster(ClusterConfig()) as cluster:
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


OTHER_VERSION = """
import sys
import ray
from stepwell import BadInput
from stepwell.configs.operations import ClusterConfig
from stepwell.workers.cluster.ray_cluster import RayCluster

with RayCluster(ClusterConfig()) as theirs:
    theirs.connect()
    address, ray.__version__ = ray.get_runtime_context().gcs_address, "2.9.0"
    ray.shutdown()
    try:
        with RayCluster(ClusterConfig(address=address)) as ours:
            ours.connect()
    except BadInput as error:
        print(error)
"""

FROZEN = """
import os, psutil, time
os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"] = "3"
import ray
from stepwell import StepwellError
from stepwell.configs.operations import ClusterConfig
from stepwell.workers.cluster.ray_cluster import RayCluster
from stepwell.workers.cluster.ray_gcs import ask_gcs, connection
from stepwell.workers.cluster.ray_private import Heartbeat

with RayCluster(ClusterConfig()) as cluster:
    del os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"]
    cluster.connect()
    connection().timeout_s = 1
    (gcs,) = [each for each in psutil.Process().children(recursive=True) if each.name() == "gcs_server"]
    gcs.suspend()
    while any(psutil.Process(thread.id).status() != psutil.STATUS_STOPPED for thread in gcs.threads()):
        time.sleep(0.01)  # until then, a thread may still answer
    try:
        ask_gcs(Heartbeat().read)
    except StepwellError as error:
        print(error)
    gcs.kill()
time.sleep(5)  # past the time at which Ray would end this process
print("The program goes on.")
"""


@pytest.mark.slow
def test_a_cluster_of_another_version_is_refused_with_both_versions():
    done = subprocess.run([sys.executable, "-c", OTHER_VERSION], capture_output=True, text=True, timeout=200)
    assert all(part in done.stdout for part in ("Ray: 2.9.0", f"Ray: {version('ray')}", "Start the cluster from")), done


@pytest.mark.slow
def test_a_gcs_that_stops_answering_is_an_error_that_the_program_can_catch():
    done = subprocess.run([sys.executable, "-c", FROZEN], capture_output=True, text=True, timeout=200)
    assert "has not answered for 1 s\nThe program goes on." in done.stdout and done.returncode == 0, done


FROZEN_AT_BOTH_ENDS = """
import sys, psutil, ray
from stepwell.configs.operations import ClusterConfig
from stepwell.workers.cluster.ray_cluster import RayCluster

def freeze():
    (process,) = [each for each in psutil.Process().children(recursive=True) if each.name() == sys.argv[1]]
    process.suspend()
    return process

with RayCluster(ClusterConfig()) as cluster:
    head, address = cluster._head
    head.wait_until(address.exists)
    first = freeze()
    cluster.connect()
    print(len(ray.nodes()), freeze() != first)
print(psutil.Process().children(recursive=True))
"""


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("victim", ["gcs_server", "raylet"])
def test_a_cluster_that_is_frozen_before_it_is_joined_or_left_holds_nothing_up(victim):
    command = [sys.executable, "-c", FROZEN_AT_BOTH_ENDS, victim]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines()[-2:] == ["1 True", "[]"] and done.returncode == 0, done


LOST_INSIDE_INIT = """
import sys, time, psutil, ray
from stepwell.cli.capture import capture_output
from stepwell.configs.operations import ClusterConfig
from stepwell.workers.cluster import ray_cluster

killed, next_job_id = [], ray._private.state.next_job_id

def kill_once():
    job = next_job_id()
    if not killed:
        (victim,) = [each for each in psutil.Process().children(recursive=True) if each.name() == sys.argv[1]]
        victim.parent().suspend()  # or the head would end the rest of Ray
        victim.kill()
        while victim.status() != psutil.STATUS_ZOMBIE or victim.num_threads() > 1:
            time.sleep(0.01)
        killed.append(victim)
    return job

ray._private.state.next_job_id, ray_cluster._JOIN_S = kill_once, int(sys.argv[2])
with ray_cluster.RayCluster(ClusterConfig()) as cluster:
    with capture_output():
        cluster.connect()
    print(len(killed), ray.get(ray.remote(num_cpus=0)(lambda: "served").remote()))
"""


@pytest.mark.slow
def test_a_raylet_that_is_lost_inside_ray_init_is_started_anew():
    command = [sys.executable, "-c", LOST_INSIDE_INIT, "raylet", "90"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines()[-1:] == ["1 served"] and done.returncode == 0, done


@pytest.mark.slow
def test_a_gcs_that_is_lost_inside_ray_init_ends_the_driver_with_the_remedy():
    command = [sys.executable, "-c", LOST_INSIDE_INIT, "gcs_server", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stderr.endswith("joined it. Run the same command to go on.\n") and done.returncode == 1, done
