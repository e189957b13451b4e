"""Several hosts on one machine: network namespaces on a bridge, from which nothing else can be reached."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from stepwell.processes.supervisor import Service
from tests.project import wait_until

RAY = {
    "RAY_AUTH_MODE": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, it uploads the current folder
    "RAY_worker_niceness": "0",
    # So that a lost node is noticed in seconds.
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
    "RAY_health_check_initial_delay_ms": "0",
}


class Host:
    def __init__(self, lan, unshare, address=None):
        self.address = address
        holder = [*unshare, "sh", "-c", "ip link set lo up && echo ready && exec cat"]
        process = lan.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not process.stdout.readline():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs iproute2 and user namespaces")
        self.pid = process.pid

    def enter(self, cwd="/"):
        """The words to put before a command."""
        return ["nsenter", "-t", str(self.pid), "-U", "-n", "-m", "--preserve-credentials", f"--wdns={cwd}"]

    def shell(self, script):
        subprocess.run([*self.enter(), "sh", "-ec", script], check=True)


class Lan(ExitStack):
    def __enter__(self):
        self.enter_context(mock.patch.dict(os.environ))
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # a trainer that an earlier test hosted here chose loopback
        self._hub, self._count = Host(self, ["unshare", "-rnm"]), 0
        self._hub.shell("ip link add hub0 type bridge; ip link set hub0 up")
        self.folder = Path(tempfile.mkdtemp(prefix="lan-", dir="/tmp"))  # short, for Ray's sockets
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        return self

    def add_host(self, hidden=None):
        """`hidden` is a folder that this host does not share."""
        n = self._count = self._count + 1
        host = Host(self, [*self._hub.enter(), "unshare", "-nm"], f"10.77.0.{n}")
        self._hub.shell(f"ip link add port{n} type veth peer name eth0 netns {host.pid}")
        self._hub.shell(f"ip link set port{n} master hub0 up")
        host.shell(f"ip addr add {host.address}/24 dev eth0; ip link set eth0 up")
        if hidden:
            host.shell(f"mount -t tmpfs none {hidden}")
        return host

    def start_ray(self, host, head=None):
        """Leaving the returned service kills the node and all its processes."""
        words = [*host.enter(), sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
        words += ["--disable-usage-stats", f"--node-ip-address={host.address}", "--object-store-memory=200000000"]
        as_head = ["--head", "--include-dashboard=false", f"--temp-dir={self.folder}"]
        words += [f"--address={head.address}:6379"] if head else as_head
        log = self.folder / f"{host.address}.log"
        node = self.enter_context(Service("Ray", words, os.environ | RAY | {"PYTHONUNBUFFERED": "1"}, log, grace_s=0))
        wait_until(lambda: node.check() or "Ray runtime started" in log.read_text())
        return node
