"""Starts runners by forking one process, so that many of them cost little more than one."""

import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from stepwell.configs.recipe import Recipe
from stepwell.environments.process_tree import kill_process_tree
from stepwell.errors import RewardRaised


class Child(NamedTuple):
    pid: int
    parent: int


class ForkServer:
    """It is started when it is first needed, and again if it has died or hung. It and all runners end when we do."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._thread = recipe, ThreadPoolExecutor(1, "fork-server")
        self._process: subprocess.Popen[bytes] | None = None

    async def fork(self, connection: int, output: int, *, preload: bool) -> Child:
        """The runner gets the two descriptors. With `preload`, it inherits the user's code already imported."""
        return await asyncio.wrap_future(self._thread.submit(self._fork, [connection, output], preload))

    async def reap(self, child: Child) -> int | None:
        """The exit code of a runner that has been killed, unless its parent has died too."""
        return await asyncio.wrap_future(self._thread.submit(self._reap, child))

    def close(self) -> None:
        if process := self._process:
            self._process = None
            kill_process_tree(process.pid)
            process.communicate()

    def _fork(self, descriptors: list[int], preload: bool) -> Child:
        for _ in range(2):
            try:
                process = self._process or self._start()
                self._control.send(("fork", preload))
                with socket.socket(fileno=os.dup(self._control.fileno())) as carrier:
                    socket.send_fds(carrier, [b"."], descriptors)
                return Child(self._answer(process, self._recipe.recovery.deadlines.startup), process.pid)
            except (EOFError, ConnectionError):  # after a timeout, the caller has closed the descriptors
                self.close()
        raise RewardRaised("no process could be started for the episodes. See logs/episode-worker.log")

    def _reap(self, child: Child) -> int | None:
        with suppress(EOFError, ConnectionError, TimeoutError):
            if self._process and self._process.pid == child.parent:
                self._control.send(("reap", child.pid))
                return self._answer(self._process, self._recipe.recovery.deadlines.heartbeat)
        return None

    def _answer(self, process: subprocess.Popen[bytes], limit_s: float) -> int:
        if not self._control.poll(min(limit_s, 1e6)):  # poll overflows at several weeks
            process.kill()
            process.wait()  # before `close`, which would end its runners too
            self.close()
            raise TimeoutError
        return int(self._control.recv())

    def _start(self) -> subprocess.Popen[bytes]:
        ours, theirs = socket.socketpair()
        # OpenMP's threads do not survive a fork. A proxy of the user's could not reach the endpoint.
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
        env = os.environ | {"OMP_NUM_THREADS": "1", "no_proxy": no_proxy, "NO_PROXY": no_proxy}
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", f"{__package__}.runner_main", str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0, env=env
            )
        self._control = Connection(ours.detach())
        self._control.send((self._recipe, sys.path))
        return self._process
