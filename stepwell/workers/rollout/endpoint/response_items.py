"""The items of OpenAI's Responses: how they fold into messages, and what an episode's later calls may refer to."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stepwell.environments.messages import Messages
from stepwell.workers.rollout.endpoint import mapping
from stepwell.workers.rollout.endpoint.fields import Field
from stepwell.workers.rollout.endpoint.mapping import Json

_OUTPUT_ID = re.compile(r"(?:rs|msg|fc|ctc)_([A-Za-z0-9]+)_\d+")


@dataclass(frozen=True)
class Item:
    kind: str
    """A message's role, `reasoning` or `call`."""
    text: str
    """A call's arguments as JSON, or any other item's content."""
    call_id: str = ""
    name: str = ""
    reply_id: str = ""
    """The reply that the item is part of, if its id tells."""


def qualified_name(item: Field, namespace: str = "") -> str:
    """The one name by which the model knows a tool in a namespace."""
    name, namespace = item["name"].require(str), namespace or item["namespace"].get(str, "")
    return f"{namespace}__{name}" if namespace else name


class ItemStore:
    """One episode's responses. Equal items are held once, since most clients resend the whole history each turn."""

    def __init__(self) -> None:
        self._histories: dict[str, tuple[Item, ...]] = {}
        self._outputs: dict[str, Item] = {}
        self._distinct: dict[Item, Item] = {}

    def keep(self, history: Sequence[Item], response: Json) -> None:
        outputs = {output["id"]: self._read_item(Field(output), set()) for output in response["output"]}
        self._outputs.update((key, self._distinct.setdefault(item, item)) for key, item in outputs.items())
        items = (*history, *outputs.values())
        self._histories[response["id"]] = tuple(self._distinct.setdefault(item, item) for item in items)

    def read_history(self, body: Field) -> list[Item]:
        previous, given = body["previous_response_id"], body["input"]
        if previous.given and previous.require(str) not in self._histories:
            raise previous.bad("is not the id of a response stored in this episode.", "previous_response_not_found")
        earlier = self._histories.get(previous.value, ())
        if isinstance(given.value, str):
            return [*earlier, Item("user", given.value)]
        if given.given and not isinstance(given.value, list):
            raise given.bad("must be a string or a list of items.")
        referenced: set[str] = set()
        return [*earlier, *(self._read_item(item, referenced) for item in given.each())]

    def _read_item(self, item: Field, referenced: set[str]) -> Item:
        item_id = item["id"].get(str, "")
        reply_id = found[1] if (found := _OUTPUT_ID.fullmatch(item_id)) else ""
        match item["type"].get(str, "item_reference" if item_id and not item["role"].given else "message"):
            case "message":
                return Item(mapping.read_role(item["role"]), mapping.read_text(item["content"]), reply_id=reply_id)
            case "reasoning":
                text = mapping.read_text(item["content"]) or mapping.read_text(item["summary"])
                return Item("reasoning", text, reply_id=reply_id)
            case "function_call":
                arguments = mapping.read_arguments(item["arguments"])
            case "custom_tool_call":
                arguments = {"input": item["input"].require(str)}
            case "function_call_output" | "custom_tool_call_output":
                return Item("tool", mapping.read_text(item["output"]), item["call_id"].require(str))
            case "item_reference":
                if item_id not in self._outputs:
                    raise item["id"].bad("is not the id of an output item stored in this episode.")
                if item_id in referenced:  # Or a small request could expand without bound.
                    raise item["id"].bad("is referred to twice. Remove one reference.")
                referenced.add(item_id)
                return self._outputs[item_id]
            case kind:
                raise item.bad(f"has type {kind!r:.60}. Only text, reasoning, function and custom tools are supported.")
        text = mapping.write_arguments(arguments)
        return Item("call", text, item["call_id"].require(str), qualified_name(item), reply_id)


def as_messages(items: Iterable[Item]) -> Messages:
    """A reply is several items on the wire, and must become one message again."""
    messages: Messages = []
    turn: list[Item] = []
    kinds: set[str] = set()
    for item in items:
        is_output = item.kind in ("reasoning", "assistant", "call")
        if turn and not (is_output and _continues(turn[-1], kinds, item)):
            messages.append(_fold(turn))
            turn, kinds = [], set()
        if is_output:
            turn.append(item)
            kinds.add(item.kind)
        elif item.kind == "tool":
            messages.append(mapping.tool_message(item.call_id, item.text))
        else:
            messages.append({"role": item.kind, "content": item.text})
    return [*messages, _fold(turn)] if turn else messages


def _continues(last: Item, kinds: set[str], item: Item) -> bool:
    if last.reply_id and item.reply_id:
        return last.reply_id == item.reply_id
    # Without ids, a reply is its reasoning first, then at most one message and any calls.
    return item.kind == "call" or kinds == {"reasoning"} or (item.kind == "assistant" and "assistant" not in kinds)


def _fold(turn: list[Item]) -> Json:
    content, reasoning = ("".join(i.text for i in turn if i.kind == kind) for kind in ("assistant", "reasoning"))
    calls = [mapping.tool_call(i.call_id, i.name, json.loads(i.text)) for i in turn if i.kind == "call"]
    return mapping.assistant_message(content, reasoning, calls)
