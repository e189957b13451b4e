"""What a second host can reach of Mooncake."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from stepwell.configs.operations import DataPlaneConfig
from stepwell.dataplane.stores.mooncake import loopback
from tests.network import Lan
from tests.optional import require


@pytest.mark.slow
def test_another_host_reaches_mooncake_only_if_the_run_has_several_nodes(tmp_path):
    require("mooncake.store")
    with Lan() as lan:
        ours, other = lan.add_host(), lan.add_host()
        script = [*ours.enter(tmp_path), sys.executable, str(Path(__file__).with_name("listeners.py")), ours.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = lan.enter_context(subprocess.Popen(script, env=os.environ, **pipes))

        def told():
            return json.loads(next(line for line in process.stdout if line.startswith("[")))

        def go_on():
            print(file=process.stdin, flush=True)

        def connecting(port, then=""):
            return [*other.enter(), "bash", "-ec", f"exec 3<>/dev/tcp/{ours.address}/{port}; {then}"]

        def reached(ports):
            return sum(not subprocess.run(connecting(port), capture_output=True).returncode for port in ports)

        (port,) = told()
        early = lan.enter_context(subprocess.Popen(connecting(port, "cat <&3")))
        lan.callback(early.kill)
        go_on()
        bystander = told()
        assert early.wait(timeout=60) == 0, "a connection from before the port was tied is cut"
        assert (reached([port]), reached(bystander)) == (0, 1)
        # Two ports each for the master, the segment's owner and a worker. The master's metrics stay on loopback.
        for expected in (0, 5):
            go_on()
            ports = told()
            assert (len(ports), reached(ports)) == (6, expected)
        go_on()
        assert process.wait(timeout=60) == 0


@pytest.mark.parametrize(
    ("settings", "nodes", "cause"),
    [({}, 2, "several nodes"), ({"master": "host:1"}, 1, "your own master"), ({"protocol": "rdma"}, 1, "RDMA")],
)
def test_a_run_that_is_open_to_the_network_says_why(settings, nodes, cause):
    assert cause in loopback.open_ports_warning(DataPlaneConfig(backend="mooncake", mooncake=settings), nodes)
    assert loopback.open_ports_warning(DataPlaneConfig(), nodes) is None


def test_on_one_node_only_a_kernel_that_refuses_gives_a_warning_and_the_run_goes_on():
    assert loopback.open_ports_warning(DataPlaneConfig(backend="mooncake"), 1) is None
    with mock.patch.object(loopback, "_tie", side_effect=PermissionError), loopback.listening_on_loopback("127.0.0.1"):
        assert "Linux 5.7" in loopback.open_ports_warning(DataPlaneConfig(backend="mooncake"), 1)
