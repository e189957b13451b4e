"""OpenAI's chat completions."""

from collections.abc import Iterator, Sequence

from stepwell.workers.rollout.endpoint import mapping
from stepwell.workers.rollout.endpoint.fields import Field
from stepwell.workers.rollout.endpoint.mapping import Json
from stepwell.workers.rollout.endpoint.session import ChatReply, ChatRequest

MAX_CHOICES = 128


def read_request(body: Field, is_retry: bool) -> ChatRequest:
    mapping.refuse_fields(
        body,
        functions="Use `tools`.",
        audio="The model writes only text.",
        web_search_options="Declare a function in `tools` instead.",
    )
    for modality in body["modalities"].each():
        modality.one_of("text")
    messages = [_read_message(message) for message in body["messages"].each()]
    if not messages:
        raise body["messages"].bad("must have at least one message.")
    return mapping.chat_request(
        body, messages, _read_tools(body), body["response_format"]["json_schema"]["schema"], is_retry
    )


def read_choices(body: Field) -> int:
    n = body["n"].get(int, 1)
    if not 1 <= n <= MAX_CHOICES:
        raise body["n"].bad(f"must be from 1 to {MAX_CHOICES}.")
    return n


def _read_message(message: Field) -> Json:
    role = mapping.read_role(message["role"], "tool")
    content = mapping.read_text(message["content"])
    if role == "tool":
        name = message["name"].get(str, "")
        return mapping.tool_message(message["tool_call_id"].require(str), content) | ({"name": name} if name else {})
    if role != "assistant":
        return {"role": role, "content": content}
    mapping.refuse_fields(message, function_call="Use `tool_calls`.", audio="Only text is.")
    reasoning = message["reasoning_content"].get(str, "") or message["reasoning"].get(str, "")
    return mapping.assistant_message(content, reasoning, [_read_call(call) for call in message["tool_calls"].each()])


def _read_call(call: Field) -> Json:
    call["type"].one_of("function", default="function")
    name, arguments = call["function"]["name"].require(str), mapping.read_arguments(call["function"]["arguments"])
    return mapping.tool_call(call["id"].require(str), name, arguments)


def _read_tools(body: Field) -> list[Json]:
    tools = [_read_tool(tool) for tool in body["tools"].each()]
    choice = body["tool_choice"]
    if not isinstance(choice.value, dict):
        return [] if choice.one_of("auto", "required", "none", default="auto") == "none" else tools
    is_list = choice["type"].one_of("function", "allowed_tools", default="function") == "allowed_tools"
    chosen = choice["allowed_tools"]["tools"].each() if is_list else [choice]
    return mapping.chosen_tools(tools, [tool["function"]["name"].require(str) for tool in chosen], choice)


def _read_tool(tool: Field) -> Json:
    if tool["type"].get(str, "function") != "function":
        raise mapping.unsupported_tool(tool)
    function = tool["function"]
    name = mapping.read_name(function["name"])
    return mapping.function_tool(name, function["description"].get(str, ""), function["parameters"].get(dict, {}))


def write_completion(replies: Sequence[ChatReply], model: str) -> Json:
    prompt, completion = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {
        "id": f"chatcmpl-{replies[0].id}",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [
            {"index": i, "message": _write_message(r.message), "finish_reason": r.finish_reason, "logprobs": None}
            for i, r in enumerate(replies)
        ],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
    }


def _write_message(message: Json) -> Json:
    calls = [
        call | {"function": call["function"] | {"arguments": mapping.write_arguments(call["function"]["arguments"])}}
        for call in message.get("tool_calls") or ()
    ]
    written = mapping.assistant_message(message["content"], message.get("reasoning_content", ""), calls)
    return written | {"content": None} if calls and not message["content"] else written


def stream(completion: Json, include_usage: bool) -> Iterator[Json]:
    head = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    if include_usage:
        head["usage"] = None
    for choice in completion["choices"]:
        for delta in _deltas(choice["message"]):
            yield head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if include_usage:
        yield head | {"choices": [], "usage": completion["usage"]}


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    for key in ("reasoning_content", "content"):
        if message.get(key):
            yield {key: message[key]}
    for i, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [call | {"index": i, "function": call["function"] | {"arguments": ""}}]}
        yield {"tool_calls": [{"index": i, "function": {"arguments": call["function"]["arguments"]}}]}
