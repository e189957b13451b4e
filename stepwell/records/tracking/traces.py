"""Sampled replies as MLflow traces."""

import json
from contextlib import suppress
from typing import Any

import xxhash

from stepwell.errors import RunFailed
from stepwell.records.markdown import fenced
from stepwell.records.schema import ShownSample


def log_traces(uri: str, run: Any, kind: str, step: int, time_s: float, samples: list[ShownSample]) -> None:
    """One trace per reply. Its id is derived, so logging it again makes no second one.

    It uses the undocumented `TracingClient`, because MLflow's public tracing calls send to a process-wide
    destination, which belongs to the user's program.
    """
    from mlflow.entities import Feedback, Span, TraceInfo, TraceLocation, TraceState
    from mlflow.tracing.client import TracingClient

    client, experiment = TracingClient(uri), run.info.experiment_id
    for index, sample in enumerate(samples):
        number = xxhash.xxh3_128_hexdigest(f"{run.info.run_id} {kind} {step} {index}".encode())
        trace_id = f"tr-{number}"
        # As a code block, because the UI renders text as Markdown, images included.
        inputs = {"messages": [{"role": "user", "content": fenced(sample.prompt)}]}
        outputs = {"messages": [{"role": "assistant", "content": fenced(sample.completion)}]}
        facts = {"step": step, **sample.model_dump(exclude={"prompt", "completion"}, exclude_none=True)}
        attributes = {
            "mlflow.traceRequestId": trace_id,
            "mlflow.spanType": "CHAT_MODEL",
            "mlflow.spanInputs": inputs,
            "mlflow.spanOutputs": outputs,
            **facts,
        }
        span = {
            "name": f"{kind} {step}",
            "trace_id": trace_id,
            "span_id": number[:16],
            "parent_span_id": None,
            "start_time_unix_nano": int(time_s * 1e9),
            "end_time_unix_nano": int(time_s * 1e9),
            "status": {"code": "STATUS_CODE_OK"},
            "attributes": {name: json.dumps(value) for name, value in attributes.items()},
        }
        _log_span(client, experiment, Span.from_dict(span))
        tags = {
            name: f"{value:.4g}" if isinstance(value, float) else str(value)[-200:] for name, value in facts.items()
        }
        # The table of traces has a column for each assessment, and none for tags unless the user adds them.
        columns = [Feedback(name, facts[name], trace_id=trace_id) for name in ("step", "reward") if name in facts]
        for column in columns:
            column.assessment_id = f"a-{xxhash.xxh3_128_hexdigest(f'{number} {column.name}'.encode())}"
        info = TraceInfo(
            trace_id=trace_id,
            trace_location=TraceLocation.from_experiment_id(experiment),
            request_time=int(time_s * 1000),
            state=TraceState.OK,
            request_preview=sample.prompt[:900],
            response_preview=sample.completion[:900],
            execution_duration=0,
            assessments=list(columns),
            trace_metadata={"mlflow.sourceRun": run.info.run_id, "mlflow.trace_schema.version": "3"},
            tags={"mlflow.traceName": span["name"], **tags},  # type: ignore[dict-item]
        )
        client.start_trace(info)


def _log_span(client: Any, experiment: str, span: Any) -> None:
    from mlflow.store.tracking.rest_store import RestStore

    try:
        client.log_spans(experiment, [span])
    except NotImplementedError as error:
        # MLflow asks a server for its version once, for 3 s. If that fails, it would refuse traces for good,
        # and only this private cache holds the answer.
        with suppress(AttributeError):
            RestStore._get_server_version.cache_clear()
        raise RunFailed(
            f"they need a server of version 3.4 or newer, with a database ({error}). "
            "logger.mlflow.trace_period=0 turns them off"
        ) from None
