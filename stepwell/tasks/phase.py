"""Makes a function of a `Run` into a Prefect task that has the run's retry policy.

Prefect is imported on first use. It takes seconds, in which a run's workers are already starting.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar
from uuid import UUID

from stepwell.errors import Recoverable, RewardRaised, WorkerLost
from stepwell.tasks.recoveries import record_recoveries
from stepwell.tasks.run import Run
from stepwell.workers.cluster.roles import RoleName

P = ParamSpec("P")
T = TypeVar("T")
RunFunction = Callable[Concatenate[Run, P], T]

_MAX_DELAY_S = 60.0

last_parent_task_run: ContextVar[UUID | None] = ContextVar("last_parent_task_run", default=None)
"""The newest parent task. Once Prefect's server has recorded its end, it has recorded every task's."""


def phase(name: str, *, workers: tuple[RoleName, ...] = ()) -> Callable[[RunFunction[P, T]], RunFunction[P, T]]:
    """A child task of a step. It retries by itself when the fault lay with its own `workers` alone."""

    def is_own_fault(run: Run, error: BaseException) -> bool:
        if isinstance(error, WorkerLost) and error.role in workers:
            if error.role == "generator" and run.lag and run.recipe.env.has_episodes:
                return False  # it held older versions too, which only the step can rebuild
            # A lost node takes others along.
            return run.fleet.all_answer(*(role for role in run.fleet.sizes if role not in workers))
        return isinstance(error, RewardRaised)

    def decorate(function: RunFunction[P, T]) -> RunFunction[P, T]:
        @functools.wraps(function)
        def attempt(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
            with run.timer.phase(name.replace("-", "_")):
                if run.attempts.failure and workers:
                    run.fleet.revive(*workers)
                    record_recoveries(run)
                return function(run, *args, **kwargs)

        return _as_task(attempt, name, name, is_own_fault if workers else None)

    return decorate


def parent_task(name: str, run_name: str) -> Callable[[RunFunction[P, T]], RunFunction[P, T]]:
    """A task whose children are phases. It starts again from the top after any recoverable fault."""

    def decorate(function: RunFunction[P, T]) -> RunFunction[P, T]:
        @functools.wraps(function)
        def attempt(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
            from prefect.runtime import task_run
            from prefect.transactions import CommitMode, transaction

            last_parent_task_run.set(UUID(task_run.id))
            # Otherwise Prefect relabels the finished phases of a failed attempt as rolled back.
            with transaction(commit_mode=CommitMode.EAGER):
                return function(run, *args, **kwargs)

        return _as_task(attempt, name, run_name, lambda run, error: True)

    return decorate


def _delay_s(run: Run, error: Recoverable) -> float:
    """The wait before the attempt that was just granted. What was lost is replaced, which waiting does not help."""
    earlier_retries = max(0, run.attempts.used - 2)
    if not earlier_retries and not isinstance(error, RewardRaised):
        return 0
    return min(_MAX_DELAY_S, run.recipe.recovery.backoff_s * 2.0 ** min(earlier_retries, 16))


def _as_task(
    function: RunFunction[P, T], name: str, run_name: str, retries_on: Callable[[Run, BaseException], bool] | None
) -> RunFunction[P, T]:
    def build(run: Run) -> Any:
        from prefect import Task
        from prefect.cache_policies import NO_CACHE
        from prefect.results import ResultRecord, ResultRecordMetadata  # type: ignore[attr-defined]

        def may_retry(task: Any, _: Any, state: Any) -> bool:
            error = state.data
            if not (isinstance(error, Recoverable) and retries_on and retries_on(run, error)):
                return False
            if will_retry := run.attempts.spend(error):
                task.retry_delay_seconds = _delay_s(run, error)  # Prefect reads it next
            return will_retry

        unstored = ResultRecordMetadata()

        # For a bare value Prefect would resolve a path to store it under, which is a fifth of its work for a task.
        @functools.wraps(function)
        def with_record(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return ResultRecord(result=function(run, *args, **kwargs), metadata=unstored)

        return Task(
            with_record,
            name=name,
            task_run_name=run_name,
            retries=run.recipe.recovery.max_attempts - 1 if retries_on else 0,
            retry_condition_fn=may_retry,
            # A stored result would be reused on Retry, when the data that it points to is long gone.
            cache_policy=NO_CACHE,
            persist_result=False,
        )

    @functools.wraps(function)
    def call(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if name not in (tasks := run.attempts.prefect_tasks):
            tasks[name] = build(run)
        result: T = tasks[name](run, *args, **kwargs)
        return result

    return call
