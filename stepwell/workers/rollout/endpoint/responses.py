"""OpenAI's Responses."""

from collections.abc import Iterator
from dataclasses import dataclass

from stepwell.workers.rollout.endpoint import mapping
from stepwell.workers.rollout.endpoint.fields import Field
from stepwell.workers.rollout.endpoint.mapping import Json
from stepwell.workers.rollout.endpoint.response_items import Item, as_messages, qualified_name
from stepwell.workers.rollout.endpoint.session import ChatReply, ChatRequest


@dataclass(frozen=True)
class Tool:
    function: Json
    """As the model is offered it."""
    address: Json
    """The `name`, and any `namespace`, by which the client knows it."""
    is_custom: bool


def read_tools(body: Field) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for entry in body["tools"].each():
        namespace = mapping.read_name(entry["name"]) if entry["type"].value == "namespace" else ""
        for field in entry["tools"].each() if namespace else [entry]:
            tool = _read_tool(field, namespace)
            name = tool.function["function"]["name"]
            if tools.setdefault(name, tool) != tool:
                raise field.bad(f"is a second tool that the model would know as {name!r:.60}. Rename one.")
    return tools


def _read_tool(tool: Field, namespace: str) -> Tool:
    kind = tool["type"].get(str, "function")
    if kind not in ("function", "custom"):
        raise mapping.unsupported_tool(tool)
    address = {"name": mapping.read_name(tool["name"])} | ({"namespace": namespace} if namespace else {})
    parameters = tool["parameters"].get(dict, {})
    if kind == "custom":
        grammar = tool["format"]["definition"].get(str, "")
        text = {"type": "string"} | ({"description": f"Text in this grammar:\n{grammar}"} if grammar else {})
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    function = mapping.function_tool(qualified_name(tool, namespace), tool["description"].get(str, ""), parameters)
    return Tool(function, address, kind == "custom")


def read_request(body: Field, history: list[Item], tools: dict[str, Tool], is_retry: bool) -> ChatRequest:
    mapping.refuse_fields(
        body,
        conversation="Use `previous_response_id`, or send the history as `input`.",
        prompt="Send the text as `instructions`.",
        background="A call returns when its reply is complete.",
    )
    messages = as_messages(history)
    if instructions := body["instructions"].get(str, ""):
        messages.insert(0, {"role": "system", "content": instructions})
    if not messages:
        raise body["input"].bad("must be a string, or have at least one item.")
    offered = _offer(tools, body["tool_choice"])
    return mapping.chat_request(body, messages, offered, body["text"]["format"]["schema"], is_retry)


def _offer(tools: dict[str, Tool], choice: Field) -> list[Json]:
    functions = [tool.function for tool in tools.values()]
    if not isinstance(choice.value, dict):
        return [] if choice.one_of("auto", "required", "none", default="auto") == "none" else functions
    is_list = choice["type"].one_of("function", "custom", "allowed_tools") == "allowed_tools"
    # A choice writes a namespaced tool as `namespace.name`.
    dotted = {
        f"{t.address['namespace']}.{t.address['name']}": key for key, t in tools.items() if "namespace" in t.address
    }
    names = map(qualified_name, choice["tools"].each() if is_list else [choice])
    return mapping.chosen_tools(functions, [dotted.get(name, name) for name in names], choice)


def write_response(reply: ChatReply, model: str, body: Field, tools: dict[str, Tool]) -> Json:
    status = "incomplete" if reply.finish_reason == "length" else "completed"
    echoed = ("instructions", "max_output_tokens", "previous_response_id")
    return {key: body[key].value for key in echoed} | {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": [
            {"id": f"{prefix}_{reply.id}_{i}"} | item
            for i, (prefix, item) in enumerate(_write_items(reply.message, status, tools))
        ],
        "parallel_tool_calls": True,
        "tool_choice": body["tool_choice"].value or "auto",
        "tools": body["tools"].value or [],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def _write_items(message: Json, status: str, tools: dict[str, Tool]) -> Iterator[tuple[str, Json]]:
    """Each item, with the prefix of its id."""
    calls = message.get("tool_calls") or ()
    if reasoning := message.get("reasoning_content"):
        yield "rs", {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
    if message["content"] or not calls:
        part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        yield "msg", {"type": "message", "role": "assistant", "status": status, "content": [part]}
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        tool = tools.get(name)
        item = {"call_id": call["id"], "status": "completed"} | (tool.address if tool else {"name": name})
        # A custom call has room for one string. With other arguments, only a function call gives them back unchanged.
        if tool and tool.is_custom and list(arguments) == ["input"] and isinstance(arguments["input"], str):
            yield "ctc", item | {"type": "custom_tool_call", "input": arguments["input"]}
        else:
            yield "fc", item | {"type": "function_call", "arguments": mapping.write_arguments(arguments)}


def stream(response: Json) -> Iterator[Json]:
    for i, (kind, event) in enumerate(_events(response)):
        yield {"type": f"response.{kind}", "sequence_number": i} | event


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    unfinished: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": unfinished}
    yield "in_progress", {"response": unfinished}
    for i, item in enumerate(response["output"]):
        key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"], "content")
        place = {"output_index": i, "item_id": item["id"]}
        empty = {"status": "in_progress", key: [] if key == "content" else ""}
        yield "output_item.added", {"output_index": i, "item": item | empty}
        if key == "content":
            yield from _part_events(item["content"][0], place | {"content_index": 0})
        else:
            yield f"{item['type']}_{key}.delta", place | {"delta": item[key]}
            yield f"{item['type']}_{key}.done", place | {key: item[key], "name": item["name"]}
        yield "output_item.done", {"output_index": i, "item": item}
    yield response["status"], {"response": response}


def _part_events(part: Json, place: Json) -> Iterator[tuple[str, Json]]:
    logprobs: Json = {"logprobs": []} if "logprobs" in part else {}
    yield "content_part.added", place | {"part": part | {"text": ""}}
    yield f"{part['type']}.delta", place | logprobs | {"delta": part["text"]}
    yield f"{part['type']}.done", place | logprobs | {"text": part["text"]}
    yield "content_part.done", place | {"part": part}
