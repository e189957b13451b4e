"""A fork is as good as a process that was started afresh, and one is started afresh if there is no fork."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from stepwell.processes.supervisor import Service
from stepwell.workers.cluster import fork_server
from tests.project import descendants, wait_until

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, random, subprocess, sys
is_fork = "torch" in sys.modules
import numpy
found = {"argv": sys.argv[1:], "folder": os.getcwd(), "env": [os.environ.get(name) for name in ("OWN", "SERVERS")]}
found |= {"name": __name__, "status": subprocess.run(["false"]).returncode, "input": input()}
print(json.dumps([is_fork, found, [random.random(), numpy.random.rand(), os.getpgid(0)]]))
"""
SPY = """
import runpy, torch
def start_cuda():
    raise SystemExit("an import started CUDA")
torch._C._cuda_getDeviceCount = torch._C._cuda_init = start_cuda
torch.cuda._device_count_nvml = lambda: 1
runpy.run_module("stepwell.workers.cluster.fork_server", run_name="__main__")
"""


@pytest.fixture(scope="module")
def server():
    folder = fork_server.socket_folder()
    command, env = [sys.executable, "-c", SPY, str(folder / "forks")], os.environ | {"SERVERS": "1"}
    with Service("It", command, env, folder / "log", grace_s=0, scratch=folder) as service:
        service.wait_until((folder / "forks.ready").exists)
        yield folder / "forks", descendants(service._supervisor)[0]


def run_script(folder, *before):
    (folder / "script.py").write_text(SCRIPT)
    command, env = [sys.executable, *before, "script.py", "two words", "é"], os.environ | {"OWN": "a=b"}
    return json.loads(subprocess.check_output(command, input="typed\n", cwd=folder, env=env, text=True))


def test_a_fork_has_its_client_s_arguments_environment_and_streams_and_a_random_state_of_its_own(server, tmp_path):
    address, process = server
    first, second = (run_script(tmp_path, *fork_server.client_command(address)) for _ in range(2))
    assert first[:2] == second[:2] == [True, run_script(tmp_path)[1]]
    assert all(one != other for one, other in zip(first[2], second[2], strict=True))
    assert process.num_threads() == 1
    wait_until(lambda: not process.children())


def test_without_a_server_the_client_runs_the_script_itself(tmp_path):
    is_fork, found, _ = run_script(tmp_path, *fork_server.client_command(tmp_path / "none"))
    assert not is_fork and found == run_script(tmp_path)[1]


@pytest.mark.extended
def test_a_frozen_server_is_passed_over_and_starts_nothing_when_it_wakes(server, tmp_path):
    address, process = server
    (tmp_path / "script.py").write_text("open('ran', 'a').write('.')")
    process.suspend()
    try:
        subprocess.run([sys.executable, *fork_server.client_command(address), "script.py"], cwd=tmp_path, check=True)
    finally:
        process.resume()
    assert run_script(tmp_path, *fork_server.client_command(address))[0]
    psutil.wait_procs(process.children(), 10)
    assert (tmp_path / "ran").read_text() == "."
