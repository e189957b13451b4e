"""Anthropic's Messages."""

from collections.abc import Iterator

from stepwell.environments.messages import Messages
from stepwell.workers.rollout.endpoint import mapping
from stepwell.workers.rollout.endpoint.fields import Field
from stepwell.workers.rollout.endpoint.mapping import Json
from stepwell.workers.rollout.endpoint.session import ChatReply, ChatRequest

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def read_request(body: Field, is_retry: bool) -> ChatRequest:
    mapping.refuse_fields(body, mcp_servers="Declare their tools in `tools`.", container="No code is run here.")
    messages = [message for turn in body["messages"].each() for message in _read_turn(turn)]
    if not messages:
        raise body["messages"].bad("must have at least one message.")
    if system := mapping.read_text(body["system"]):
        messages.insert(0, {"role": "system", "content": system})
    output = body["output_format"] if body["output_format"].given else body["output_config"]["format"]
    return mapping.chat_request(body, messages, _read_tools(body), output["schema"], is_retry)


def wants_thinking(body: Field) -> bool:
    """A client that did not ask for thinking blocks commonly takes the first block for the text."""
    return body["thinking"]["type"].get(str, "disabled") != "disabled"


def _read_turn(turn: Field) -> Messages:
    role, content = mapping.read_role(turn["role"]), turn["content"]
    if not isinstance(content.value, list):
        return [{"role": role, "content": mapping.read_text(content)}]
    texts, thoughts, calls, results = [], [], [], []
    for block in content.each():
        match role, None if isinstance(block.value, str) else block["type"].value:
            case "assistant", "thinking":
                thoughts.append(block["thinking"].require(str))
            case "assistant", "redacted_thinking":
                pass  # Another model's, and encrypted.
            case "assistant", "tool_use":
                name, arguments = block["name"].require(str), block["input"].get(dict, {})
                calls.append(mapping.tool_call(block["id"].require(str), name, arguments))
            case "user", "tool_result":
                result = mapping.read_text(block["content"])
                results.append(mapping.tool_message(block["tool_use_id"].require(str), result))
            case _, "thinking" | "tool_use" | "tool_result":
                raise block.bad(f"is a {block['type'].value} block, which a message of role {role} cannot have.")
            case _:
                texts.append(mapping.read_part(block))
    if role == "assistant":
        return [mapping.assistant_message("".join(texts), "".join(thoughts), calls)]
    return results if results and not texts else [*results, {"role": role, "content": "".join(texts)}]


def _read_tools(body: Field) -> list[Json]:
    tools = [_read_tool(tool) for tool in body["tools"].each()]
    choice = body["tool_choice"]
    kind = choice["type"].one_of("auto", "any", "tool", "none", default="auto")
    if kind == "tool":
        return mapping.chosen_tools(tools, [choice["name"].require(str)], choice)
    return [] if kind == "none" else tools


def _read_tool(tool: Field) -> Json:
    if tool["type"].get(str, "custom") != "custom":
        raise mapping.unsupported_tool(tool)
    name = mapping.read_name(tool["name"])
    return mapping.function_tool(name, tool["description"].get(str, ""), tool["input_schema"].get(dict, {}))


def write_message(reply: ChatReply, model: str, thinking: bool) -> Json:
    blocks: list[Json] = []
    calls = reply.message.get("tool_calls") or ()
    if thinking and (reasoning := reply.message.get("reasoning_content")):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": reply.id})
    if reply.message["content"] or not calls:
        blocks.append({"type": "text", "text": reply.message["content"]})
    for call in calls:
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    stop_string = reply.stop_string if reply.finish_reason == "stop" else None
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": "stop_sequence" if stop_string else _STOP_REASONS[reply.finish_reason],
        "stop_sequence": stop_string,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def stream(message: Json) -> Iterator[Json]:
    unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
    yield {
        "type": "message_start",
        "message": message | unfinished | {"usage": message["usage"] | {"output_tokens": 0}},
    }
    for i, block in enumerate(message["content"]):
        empty, deltas = _split(block)
        yield {"type": "content_block_start", "index": i, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": i, "delta": delta}
        yield {"type": "content_block_stop", "index": i}
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _split(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a block starts with empty, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": mapping.write_arguments(block["input"])}]
    keys = ("thinking", "signature")
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
