"""An episode's calls as the spans of an MLflow trace. All text is fenced, since the UI renders it as Markdown."""

from dataclasses import dataclass, field
from typing import Any

from stepwell.records.episode_traces import EpisodeTrace, Span
from stepwell.records.markdown import fenced
from stepwell.records.messages import as_messages, as_text, text_of

MAX_SPANS = 200
MAX_CHARACTERS = 4000
"""Of a span's inputs, and of its outputs."""
_MAX_MESSAGES = 8
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class TraceSpan:
    name: str
    kind: str
    start_s: float
    """In seconds since the epoch."""
    seconds: float
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def child_spans(trace: EpisodeTrace) -> list[TraceSpan]:
    """The first and the last calls, if there are too many."""
    spans = sorted(trace.spans, key=lambda span: span.start_s)
    if len(spans) > MAX_SPANS:
        spans = spans[: MAX_SPANS // 2] + spans[-MAX_SPANS // 2 :]
    return [_child(span, trace.started + span.start_s) for span in spans]


def token_usage(spans: list[Span]) -> dict[str, int]:
    """Under MLflow's names."""
    prompt, completion = (sum(span.tokens.get(name, 0) for span in spans) for name in ("prompt", "completion"))
    return {"input_tokens": prompt, "output_tokens": completion, "total_tokens": prompt + completion}


def cut(text: str, limit: int = MAX_CHARACTERS) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def _child(span: Span, start_s: float) -> TraceSpan:
    name, error = cut(span.name, 100), cut(as_text(span.output), 500) if span.is_error else None
    if span.kind == "reply":
        inputs, outputs = _chat(span.input, "user"), _chat(span.output, "assistant")
        attributes = {"mlflow.chat.tokenUsage": token_usage([span]), "tokens": span.tokens}
        return TraceSpan(name, "CHAT_MODEL", start_s, span.seconds, inputs, outputs, attributes, error)
    given, returned = ("arguments", "result") if span.kind == "tool" else ("reply", "response")
    inputs, outputs = {given: fenced(cut(as_text(span.input)))}, {returned: fenced(cut(as_text(span.output)))}
    return TraceSpan(name, "TOOL", start_s, span.seconds, inputs, outputs, {"kind": span.kind}, error)


def _chat(value: Any, role: str) -> dict[str, Any]:
    messages = as_messages(value, role)
    if (extra := len(messages) - _MAX_MESSAGES) > 0:
        messages[1 : extra + 2] = [{"role": "system", "content": f"[{extra + 1} messages are left out]"}]
    return {
        "messages": [
            {
                "role": message["role"] if message["role"] in _ROLES else role,
                "content": fenced(cut(text_of(message), MAX_CHARACTERS // len(messages))),
            }
            for message in messages
        ]
    }
