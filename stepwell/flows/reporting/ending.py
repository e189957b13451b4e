"""How a flow run's end is shown in Prefect: its state, and the last entry of its log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import State, get_run_logger
from prefect.exceptions import Abort, CancelledRun, TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Cancelled

from stepwell.configs.secrets import redact
from stepwell.errors import Recoverable, StepwellError
from stepwell.flows.retry import this_flow_run
from stepwell.records.views import RunResult

STOPPED = "Stopped. Retry goes on from the last finished step."

# What Prefect's engines log about a fault that we report ourselves, with its own frames and with `\n` for line breaks.
_ENGINE_LINES = (
    "Task run failed with",
    "Crash detected!",
    "Encountered exception during execution",
    "Engine execution",
    "Flow run was cancelled",
    "Finished in state",
)
_has_logged_end: dict[str, bool] = {}
"""Whether each of our flow runs in this process has logged its end, by id. A user's own flows are not filtered."""


def _should_log(record: logging.LogRecord) -> bool:
    has_logged = _has_logged_end.get(str(getattr(record, "flow_run_id", None)))
    is_covered = has_logged or (has_logged is not None and record.name == "prefect.task_runs")
    return not (is_covered and str(record.msg).startswith(_ENGINE_LINES))


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_should_log)


class EndedEarly(CancelledRun):
    """What Prefect raises to the caller of a flow that ended with neither a success nor a fault."""

    def __init__(self, message: str, result: RunResult | None = None) -> None:
        super().__init__(message)
        self.result = result


@contextmanager
def reporting_final_state() -> Iterator[None]:
    """Wraps the whole body of a flow, so that what stopped it is logged once, and last."""
    _has_logged_end[str(flow_run.id)] = False
    try:
        yield
    except (KeyboardInterrupt, TerminationSignal):
        _log_final(logging.INFO, STOPPED)
        raise
    except Recoverable as error:  # from a subflow of steps, whose parent then gives the whole message
        _log_final(logging.ERROR, error.cause)
        raise
    except StepwellError as error:
        _log_final(logging.ERROR, str(error))
        raise
    except Exception as error:
        get_run_logger().exception("The traceback of an unexpected error:")
        _log_final(logging.ERROR, f"{type(error).__name__}: {error}\nRetry goes on from the last finished step.")
        raise


def skipped() -> State[Any]:
    return _ended_early("Skipped", "Skipped, because this schedule's previous run has not ended.", None)


def stopped_if_unfinished(result: RunResult) -> State[Any] | None:
    if result.model_dir:
        return None
    message = f"Stopped at the time limit after step {result.step}, with a checkpoint. Retry goes on from there."
    return _ended_early("Stopped", message, result)


def _ended_early(name: str, message: str, result: RunResult | None) -> State[Any]:
    _log_final(logging.INFO, message)
    # Prefect raises this data. Only an `Abort` ends a runner's or worker's process with status 0 and no logged error.
    data = Abort(message) if this_flow_run().deployment_id else EndedEarly(message, result)
    return Cancelled(name=name, message=message, data=data)


def _log_final(level: int, text: str) -> None:
    get_run_logger().log(level, "%s", redact(text))
    _has_logged_end[str(flow_run.id)] = True
