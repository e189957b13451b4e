"""The workarounds that need private parts of Ray. They are why pyproject.toml allows one minor version of it."""

import itertools
import json
import os
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray._private import node, ray_constants, services, worker
from ray.exceptions import RayError
from ray.experimental import internal_kv

_BEAT_S = 0.5
_raylet: Any = ray._raylet  # its stubs lack most of it


def start_minimal_head(folder: Path, before_worker: list[str]) -> None:
    """A one-node cluster without the helper processes that `ray.init` has no option to leave out.

    Python gets the arguments `before_worker` ahead of the script of each worker.
    """
    # Ray starts its dashboard process even with include_dashboard=False, and that process asks cloud
    # metadata addresses even with usage statistics off. Actors work without it.
    services.start_api_server = lambda *args, **kwargs: (None, None)
    # Nothing scales this cluster or reads its workers' output, and each of these processes wakes all the time.
    for name in ("start_monitor", "start_log_monitor"):
        setattr(node.Node, name, lambda self: None)
    start_process = services.start_ray_process

    def start_edited(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        is_raylet = process_type == ray_constants.PROCESS_TYPE_RAYLET
        return start_process(
            _edit_raylet(command, before_worker) if is_raylet else command, process_type, *args, **kwargs
        )

    services.start_ray_process = start_edited
    # Our actors reserve no CPUs, and Ray would start an idle process for each one that it is told of.
    ray.init("local", num_cpus=0, include_dashboard=False, log_to_driver=False, _temp_dir=str(folder))


def _edit_raylet(command: list[str], before_worker: list[str]) -> list[str]:
    flags = dict(word.partition("=")[::2] for word in command)
    script = str(Path(worker.__file__).with_name("workers") / "default_worker.py")
    plain, forked = subprocess.list2cmdline([script]), subprocess.list2cmdline([*before_worker, script])
    # The raylet insists on a dashboard agent, and waits for its ports. Those of a minimal installation are -1 too.
    for name in (
        _raylet.METRICS_AGENT_PORT_NAME,
        _raylet.METRICS_EXPORT_PORT_NAME,
        _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    ):
        _raylet.persist_port(flags["--session_dir"], flags["--node_id"], name, -1)
    return [
        *command,  # a flag's last value counts
        f"--python_worker_command={flags['--python_worker_command'].replace(plain, forked)}",
        f'--dashboard_agent_command=sh -c "exec sleep {2**31 - 1}"',  # the raylet adds flags, which sh ignores
    ]


def set_process_title(title: str) -> None:
    _raylet.setproctitle(title)


def head_is_whole() -> bool:
    """Whether the GCS and the raylet that `start_minimal_head` started still run."""
    head: Any = worker._global_node
    return not head.dead_processes()


def init_options(*, is_private: bool) -> dict[str, Any]:
    """The driver's extra arguments for `ray.init`.

    It also renews settings that Ray takes from the environment on import, which may have happened already.
    """
    _raylet.Config.initialize("")
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    if is_private:
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray_constants.NUM_REDIS_GET_RETRIES = 1  # each takes 40 s, and a private GCS does not come back
    return {"_node_ip_address": "127.0.0.1"} if is_private else {}


@contextmanager
def before_registering(check: Callable[[], object]) -> Iterator[None]:
    """Around `ray.init`: calls `check` just before the driver registers with its raylet.

    If that is lost by then, Ray ends the whole process.
    """
    core_worker = _raylet.CoreWorker

    def checked(*args: Any) -> Any:
        check()
        return core_worker(*args)

    _raylet.CoreWorker = checked
    try:
        yield
    finally:
        _raylet.CoreWorker = core_worker


def as_future(reference: Any) -> Future[Any]:
    """An `ObjectRef` as a future that drops the reference once done. Unlike `ray.get`, waiting lets signals through.

    Tracebacks keep futures alive, and other threads let go of those at any time. Ray ends the whole process if a
    reference is released while it shuts down.
    """
    call: Future[Any] = reference.future()
    call.add_done_callback(lambda done: delattr(done, "object_ref"))
    return call


class Beat(NamedTuple):
    pid: int
    created: float
    """The process's start time, which tells it from a later process with the same id."""
    number: int


class Heartbeat:
    """A counter that a thread of the actor's process keeps raising in the GCS's key-value store.

    The public way is an actor method in its own concurrency group. But with any such group, Ray runs all other methods
    off the main thread too, and the user's environments, tools and extensions could no longer time out by a signal.
    """

    def __init__(self) -> None:
        self._key = f"stepwell/heartbeat/{uuid.uuid4().hex}"

    def start(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()

    def read(self) -> Beat | None:
        value = internal_kv._internal_kv_get(self._key)
        return Beat(*json.loads(value)) if value else None

    def delete(self) -> None:
        internal_kv._internal_kv_del(self._key)

    def _beat(self) -> None:
        process = os.getpid(), psutil.Process().create_time()
        for number in itertools.count():
            with suppress(RayError):
                internal_kv._internal_kv_put(self._key, json.dumps([*process, number]))
            time.sleep(_BEAT_S)
