"""Rewrites a conversation into a form that its chat template can render without losing a message."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from stepwell.environments.messages import Messages
from stepwell.environments.tool_calls.readers import as_call
from stepwell.environments.tool_calls.reply import MALFORMED_NAME, call_id
from stepwell.environments.tool_calls.support import MARK, ToolSupport

_INSTRUCTIONS = (
    "You can use these tools:\n{}\nTo use one, write <tool_call>"
    '{{"name": "...", "arguments": {{...}}}}</tool_call> and stop. You then get its result.'
)


def complete(tool: dict[str, Any]) -> dict[str, Any]:
    """Adds what APIs let a tool omit and templates expect."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if not tool["function"].get(key)}
    return tool | {"function": tool["function"] | missing}


def system_messages(text: str | None, tools: Sequence[dict[str, Any]], support: ToolSupport) -> Messages:
    """The system message, if one is needed, with the tools where the template has no other place for them."""
    if not tools or support.tools_via == "argument":
        return [] if text is None else [{"role": "system", "content": text}]
    described = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    if support.tools_via == "system_key":
        return [{"role": "system", "content": text or "", "tools": f"[{', '.join(described)}]"}]
    instructions = _INSTRUCTIONS.format("\n".join(described))
    return [{"role": "system", "content": "\n\n".join(filter(None, [text, instructions]))}]


def stand_in(
    reply: dict[str, Any], answer: Messages, support: ToolSupport, escape: Callable[[str], str]
) -> dict[str, Any]:
    """A reply that ends with `MARK`, after which the template renders `answer` as it would after `reply`."""
    results = [message for message in answer[:1] if message["role"] == "tool"]
    calls = reply.get("tool_calls") or [  # some templates render no result without a call
        {"id": result.get("tool_call_id"), "function": {"name": result.get("name") or MALFORMED_NAME}}
        for result in results
    ]
    if not calls or not support.arguments_as:
        return {"role": "assistant", "content": MARK}
    calls = calls if support.takes_parallel_calls else [calls[0] | {"id": None}]  # every result follows it, in order
    arguments = [*[{}] * (len(calls) - 1), {"text": MARK}]
    listed = [
        call | {"type": "function", "function": {"name": escape(call["function"]["name"]), "arguments": each}}
        for call, each in zip(calls, arguments, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def adapt(messages: Messages, support: ToolSupport, has_tools: bool, is_appended: bool = False) -> Messages:
    """`messages` follow the system message. If they are appended to a prompt, none can be moved to its start."""
    unrendered = set()
    if any(message["role"] == "system" for message in messages) and (
        support.late_system == "lost" or (is_appended and support.late_system == "moved")
    ):
        unrendered.add("system")
    has_calls = any(message.get("tool_calls") for message in messages)
    if (has_tools or has_calls or is_appended) and any(message["role"] == "tool" for message in messages):
        unrendered |= {"tool"} if support.tools_via == "instructions" else set()
    if has_calls:
        messages = _with_native_calls(messages, support) if support.arguments_as else _with_written(messages, support)
    # transformers passes reasoning on as `thinking` too, but not under this name, which some templates read.
    messages = [m | {"reasoning": m["reasoning_content"]} if m.get("reasoning_content") else m for m in messages]
    return _as_user_messages(messages, unrendered) if unrendered else messages


def as_turns(messages: Messages, support: ToolSupport) -> Messages:
    """With one assistant message for each turn that the model would generate, and nothing of it after the results."""
    calling = [message for message in messages if message.get("tool_calls")]
    if not calling or not support.arguments_as:
        return messages
    if any(message["content"] for message in calling) and support.text_ends_turn:
        messages = [
            _text_as_reasoning(m) | {"had_only_text": not m.get("reasoning_content")} if m.get("tool_calls") else m
            for m in messages
        ]
    if any(len(message["tool_calls"]) > 1 for message in calling) and not support.takes_parallel_calls:
        return _with_native_calls(messages, support)
    return messages


def _with_written(messages: Messages, support: ToolSupport) -> Messages:
    write = support.formats[0].write
    assert write  # only such a format is asked for where the template renders no calls
    rewritten = []
    for message in messages:
        texts = [message["content"]]
        if calls := message.get("tool_calls"):
            texts.append(write([as_call(call.get("function", call)) for call in calls]))
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        rewritten.append(kept | {"content": "\n".join(filter(None, texts))})
    return rewritten


def _with_native_calls(messages: Messages, support: ToolSupport) -> Messages:
    turns: list[tuple[dict[str, Any], Messages]] = []
    for message in messages:
        if message["role"] == "tool" and turns and turns[-1][0].get("tool_calls"):
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    if (last := turns[-1])[1] and last[0]["content"] and support.text_ends_turn:  # no reply could follow
        turns[-1] = _text_as_reasoning(last[0]), last[1]
    return [each for message, results in turns for each in _turn(message, results, support)]


def _text_as_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    reasoning = "\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
    return message | {"content": "", "reasoning_content": reasoning}


def _turn(message: dict[str, Any], results: Messages, support: ToolSupport) -> Messages:
    if not (calls := message.get("tool_calls")):  # templates test for the key, not for its value
        return [{key: value for key, value in message.items() if key != "tool_calls"}]
    has_reasoning = bool(message.get("reasoning_content"))
    if message["content"] and not (support.takes_text_with_reasoning if has_reasoning else support.takes_text):
        message = _text_as_reasoning(message)
    positions = {call.get("id"): i for i, call in enumerate(calls) if call.get("id")}
    calls = [_call(call, support) for call in calls]
    answers: list[Messages] = [[] for _ in calls]
    for i, result in enumerate(results):
        position = positions.get(result.get("tool_call_id"), min(i, len(calls) - 1))
        call = calls[position]
        named = {"name": result.get("name") or call.get("function", call)["name"], "tool_call_id": call.get("id")}
        answers[position].append(result | named)
    # Most templates show no ids, so only its position says which call a result answers.
    if len(calls) == 1 or support.takes_parallel_calls:
        return [message | {"tool_calls": calls}, *(result for answer in answers for result in answer)]
    silent = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
    speakers = [message, *[silent] * (len(calls) - 1)]
    parts = zip(speakers, calls, answers, strict=True)
    return [each for speaker, call, answer in parts for each in (speaker | {"tool_calls": [call]}, *answer)]


def _call(call: dict[str, Any], support: ToolSupport) -> dict[str, Any]:
    if not re.fullmatch(r"[a-zA-Z0-9]{9}", str(call.get("id"))) and not support.takes_any_id:
        call = call | {"id": call_id(str(call.get("id")), 0)}
    if support.arguments_as == "json" and isinstance(arguments := call.get("function", {}).get("arguments"), dict):
        call = call | {"function": call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}
    return call


def _as_user_messages(messages: Messages, roles: set[str]) -> Messages:
    """Each joins the user's messages beside it, since many templates want the roles to alternate."""
    rewritten = []
    for _, group in groupby(messages, lambda message: message["role"] in {"user", *roles}):
        run = list(group)
        if any(message["role"] in roles for message in run):
            texts = (
                f"<tool_response>{m['content']}</tool_response>" if m["role"] == "tool" else m["content"] for m in run
            )
            run = [{"role": "user", "content": "\n".join(texts)}]
        rewritten += run
    return rewritten
