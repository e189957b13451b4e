"""What it takes to host a worker. Workers are plain classes; a runtime gives each a process."""

import os
import pkgutil
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from stepwell.dataplane.stores.shard import StoreShards
from stepwell.errors import Gone, RunFailed, StepwellError, WorkerLost
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.cluster.out_of_memory import out_of_memory
from stepwell.workers.cluster.placement import Request
from stepwell.workers.cluster.roles import MODEL_ROLES, ROLES, RoleName


class Outcome(NamedTuple):
    result: Any
    error: Exception | None
    """One of stepwell's own, or else `Unexpected`, `Gone` or `Unanswered`."""
    traffic: dict[str, float]
    """What the call moved through the data plane."""


class Node(NamedTuple):
    id: str
    address: str

    def __str__(self) -> str:
        return f"{self.address}/{self.id[:8]}"


class ClusterLost(WorkerLost):
    """All workers are lost with it."""

    def __init__(self, message: str, role: str = "ray") -> None:
        super().__init__(message, role)


class Unexpected(Exception):
    """A worker raised something that stepwell didn't. Its state can't be trusted any more."""


class Unanswered(Exception):
    """A call's outcome was lost on the way. It may have run."""


class Host:
    """Runs a worker's methods. Errors travel as values, so that they arrive as they were raised."""

    def __init__(self) -> None:
        self._worker: Any = None
        self._started_as: tuple[RoleName, WorkerSetup] | None = None
        self._out_of_memory: RunFailed | None = None
        """Answers every later call too, since the worker may have stopped in the middle of an update."""

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Outcome:
        if self._out_of_memory:
            return Outcome(None, self._out_of_memory, {})
        try:
            target = self if method in ("load", "run", "start", "ping") else self._worker
            result = getattr(target, method)(*args, **kwargs or {})
        except Exception as error:
            if method == "call_for_script" and isinstance(error, StepwellError):  # it may go on with a smaller batch
                return Outcome(None, error, {})
            return Outcome(None, self._for_the_driver(error), {})
        client = getattr(self._worker, "client", None)
        return Outcome(result, None, client.take_traffic() if client else {})

    def load(self, name: str) -> None:
        pkgutil.resolve_name(name)

    def run(self, name: str, *args: Any) -> Any:
        """Runs a function by name, so that the driver need not import it, and torch with it."""
        return pkgutil.resolve_name(name)(*args)

    def start(self, builder: str, *args: Any) -> None:
        if role := next((role for role in MODEL_ROLES if ROLES[role].builder == builder), None):
            self._started_as = role, args[0]
        self._worker = self.run(builder, *args)

    def ping(self) -> int:
        if hasattr(self._worker, "check_health"):
            self._worker.check_health()
        return os.getpid()

    def _for_the_driver(self, error: Exception) -> Exception:
        self._out_of_memory = out_of_memory(error, *self._started_as) if self._started_as else None
        if isinstance(error, StepwellError | Gone) and not self._out_of_memory:
            return error
        traceback.print_exception(error)
        first_line = str(error).strip().partition("\n")[0]
        return self._out_of_memory or Unexpected(f"{type(error).__name__}: {first_line}")


class Actor(Protocol):
    """A `Host` in some process. It runs calls one at a time, in order."""

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]: ...

    def outcome(self, call: Future[Any]) -> Outcome:
        """The outcome of a call that has finished."""

    def heartbeat(self) -> object:
        """A value that keeps changing while the process runs, busy or not.

        None before it has started. Raises `Gone` if it never will.
        """

    def kill(self, *, by_force: bool) -> None: ...


class Runtime(Protocol):
    request: Request
    """What is reserved for the workers."""

    def spawn(self, role: RoleName, rank: int) -> Actor: ...

    def node_of(self, role: RoleName, rank: int) -> Node: ...

    def replace_lost_nodes(self) -> None:
        """Raises `ClusterLost` if only `restart` can help."""

    def restart(self) -> None:
        """Gives up the cluster with all its actors, and reserves the same again on a new one."""

    def store_shards(self, actors: Sequence[Any]) -> StoreShards: ...

    def close(self) -> None: ...
