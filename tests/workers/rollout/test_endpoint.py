"""The endpoint, called by the real OpenAI and Anthropic clients and the Agents SDK, in front of a scripted session."""

import asyncio
import copy
import gc
import inspect
import json
import logging
import re
import signal
import socket
import threading
import weakref
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

import agents
import anthropic
import httpx
import openai
import pytest
from openai.types.chat import ChatCompletionChunk

from stepwell.configs.env import EndpointConfig
from stepwell.errors import BadInput
from stepwell.workers.rollout.endpoint.server import Endpoint
from stepwell.workers.rollout.endpoint.session import ChatReply, ChatRequest, Refused

agents.set_tracing_disabled(True)

LIMIT = 2**18
ASK = {"role": "user", "content": "Go"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CHAT, RESPONSES, MESSAGES = ROUTES = ("chat/completions", "responses", "messages")


def function(name, description="", parameters=SCHEMA):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(call_id, name, /, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def said(content="", *calls, reasoning=""):
    extras = {"tool_calls": list(calls), "reasoning_content": reasoning}
    return {"role": "assistant", "content": content} | {key: value for key, value in extras.items() if value}


def result(made, content="ok"):
    return {"role": "tool", "content": content, "tool_call_id": made["id"], "name": made["function"]["name"]}


TOOLS = [function("weather", "Today's."), function("clock")]
CALLS = [call("c1", "weather", city='Zürich\u2028"東京"', days=[1, 2.5, None, {"a": True}]), call("c2", "clock")]
TURNS = [
    said(" Grüß dich\u2028🙂\n\ndata: [DONE]\n"),
    said(),
    said("", *CALLS),
    said("Let me look.", *CALLS, reasoning="Two things\nto do."),
    said("", CALLS[0], reasoning="Quietly."),
    said("", reasoning="Nothing to say."),
    said("Done."),
]


class Script:
    """Gives its replies in order, then the last one again. A reply may be an exception, or a coroutine function."""

    def __init__(self):
        self.replies, self.requests, self.ending = [said("Hi")], [], {}

    async def chat(self, request):
        self.requests.append(request)
        n = len(self.requests)
        message = self.replies[min(n, len(self.replies)) - 1]
        if isinstance(message, BaseException):
            raise message
        message = await message() if callable(message) else copy.deepcopy(message)
        reply = ChatReply(f"r{n}", message, "tool_calls" if "tool_calls" in message else "stop", None, 11, 7)
        return replace(reply, **self.ending)

    def count_tokens(self, request):
        self.requests.append(request)
        return 42


@pytest.fixture(scope="module")
def on_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="module")
def endpoint(on_loop):
    endpoint = Endpoint(EndpointConfig(max_request_mib=LIMIT / 2**20), "policy", "127.0.0.1")
    on_loop(endpoint.start())
    yield endpoint
    on_loop(endpoint.close())


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def token(endpoint, script):
    with endpoint.admit(script) as token:
        yield token


@pytest.fixture
def connect(endpoint, token):
    def connect(kind, **options):
        http_client = plain_http_client(kind)
        given = {"base_url": endpoint.base_url, "api_key": token, "http_client": http_client}
        return kind(**given | options, _strict_response_validation=True)

    return connect


def plain_http_client(kind):
    """Loading certificates for each client would take most of these tests' time, and no proxy may be used."""
    sdk = openai if "OpenAI" in kind.__name__ else anthropic
    make = sdk.DefaultAsyncHttpxClient if kind.__name__.startswith("Async") else sdk.DefaultHttpxClient
    return make(verify=False, trust_env=False)


@pytest.fixture
def post(endpoint, token, http):
    def post(route, raw=None, **fields):
        body = ({"input": [ASK]} if route == RESPONSES else {"messages": [ASK]}) | fields
        content = json.dumps(body) if raw is None else raw
        return http.post(f"{endpoint.base_url}/{route}", content=content, headers={"x-api-key": token})

    return post


async def settled(value):
    return await value if inspect.isawaitable(value) else value


async def streamed(manager, final):
    if hasattr(manager, "__aenter__"):
        async with manager as stream:
            return await getattr(stream, final)()
    with manager as stream:
        return getattr(stream, final)()


def after(turn):
    return [result(made) for made in turn.get("tool_calls", ())] or [ASK]


def assert_each_call_extends_the_last(script):
    history = [ASK]
    assert len(script.requests) == len(TURNS)
    for request, turn in zip(script.requests, TURNS, strict=True):
        assert request.messages == history
        assert list(request.tools) == TOOLS
        history = [*history, turn, *after(turn)]


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
@pytest.mark.parametrize("way", ["object", "dump", "stream"])
def test_chat_completions_round_trip(connect, script, kind, way):
    script.replies = TURNS

    async def converse():
        client, messages = connect(kind), [ASK]
        for turn in TURNS:
            asked = {"model": "any", "messages": messages, "tools": TOOLS}
            if way == "stream":
                manager = client.chat.completions.stream(**asked, stream_options={"include_usage": True})
                completion = await streamed(manager, "get_final_completion")
            else:
                completion = await settled(client.chat.completions.create(**asked))
            (choice,) = completion.choices
            assert choice.finish_reason == ("tool_calls" if "tool_calls" in turn else "stop")
            assert (choice.message.content or "", completion.usage.total_tokens) == (turn["content"], 18)
            results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in choice.message.tool_calls or ()]
            messages += [choice.message if way == "object" else choice.message.model_dump(), *(results or [ASK])]
        await settled(client.close())

    asyncio.run(converse())
    assert_each_call_extends_the_last(script)


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
@pytest.mark.parametrize("way", ["object", "dump", "without ids", "references", "previous", "stream"])
def test_responses_round_trip(connect, script, kind, way):
    script.replies = TURNS
    resend = {
        "dump": lambda item: item.model_dump(),
        "without ids": lambda item: item.model_dump(exclude={"id"}),
        "references": lambda item: {"type": "item_reference", "id": item.id},
    }.get(way, lambda item: item)

    async def converse():
        client, asked = connect(kind), {"input": [ASK]}
        asked |= {"model": "any", "tools": [{"type": "function"} | tool["function"] for tool in TOOLS]}
        for turn in TURNS:
            if way == "stream":
                response = await streamed(client.responses.stream(**asked), "get_final_response")
            else:
                response = await settled(client.responses.create(**asked))
            assert (response.output_text, response.status) == (turn["content"], "completed")
            assert (response.usage.input_tokens, response.usage.output_tokens) == (11, 7)
            calls = [item for item in response.output if item.type == "function_call"]
            new = [{"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls] or [ASK]
            if way == "previous":
                asked |= {"input": new, "previous_response_id": response.id}
            else:
                asked["input"] += [*map(resend, response.output), *new]
        await settled(client.close())

    asyncio.run(converse())
    assert_each_call_extends_the_last(script)


@pytest.mark.parametrize("kind", [anthropic.Anthropic, anthropic.AsyncAnthropic])
@pytest.mark.parametrize("way", ["object", "dump", "stream"])
def test_messages_round_trip(connect, script, kind, way):
    script.replies = TURNS
    tools = [{"name": "weather", "description": "Today's."}, {"name": "clock"}]

    async def converse():
        client, messages = connect(kind), [ASK]
        asked = {"model": "any", "max_tokens": 9, "thinking": {"type": "adaptive"}}
        asked["tools"] = [tool | {"input_schema": SCHEMA} for tool in tools]
        for turn in TURNS:
            if way == "stream":
                message = await streamed(client.messages.stream(**asked, messages=messages), "get_final_message")
            else:
                message = await settled(client.messages.create(**asked, messages=messages))
            assert message.stop_reason == ("tool_use" if "tool_calls" in turn else "end_turn")
            assert (message.usage.input_tokens, message.usage.output_tokens) == (11, 7)
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": block.id, "content": "ok"} for block in calls]
            content = [block.model_dump() for block in message.content] if way == "dump" else message.content
            messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results or "Go"}]
        await settled(client.close())

    asyncio.run(converse())
    assert_each_call_extends_the_last(script)


@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_uses_tools_a_sub_agent_and_a_handoff(connect, script, model, streams):
    sums = [call("c1", "add", a=1, b=2), call("c2", "add", a=3, b=4)]
    ask, handoff = call("c3", "ask_poet", input="Rhyme."), call("c4", "transfer_to_closer")
    turns = [said("Adding.", *sums, reasoning="Twice."), said("", ask), said("Time."), said("Over.", handoff)]
    script.replies = [*turns, said("Ten."), said("Welcome.")]

    @agents.function_tool
    async def add(a: int, b: int) -> int:
        return a + b

    async def run(agent, items):
        if not streams:
            return await agents.Runner.run(agent, items)
        outcome = agents.Runner.run_streamed(agent, items)
        events = [event.data async for event in outcome.stream_events() if event.type == "raw_response_event"]
        assert [e.delta for e in events if e.type == "response.output_text.delta"][-1] == outcome.final_output
        return outcome

    async def converse():
        async with connect(openai.AsyncOpenAI) as client:
            policy = model("any", client)
            poet, closer = (agents.Agent(name, instructions=name, model=policy) for name in ("poet", "closer"))
            tools = [add, poet.as_tool("ask_poet", "Rhymes.")]
            first = await run(
                agents.Agent("boss", instructions="boss", model=policy, tools=tools, handoffs=[closer]), "Go"
            )
            assert (first.final_output, first.last_agent) == ("Ten.", closer)
            assert (await run(closer, [*first.to_input_list(), ASK])).final_output == "Welcome."

    asyncio.run(converse())
    seen = [request.messages for request in script.requests]
    assert [messages[0]["content"] for messages in seen] == ["boss", "boss", "poet", "boss", "closer", "closer"]
    assert [tool["function"]["name"] for tool in script.requests[0].tools] == ["add", "ask_poet", "transfer_to_closer"]
    assert seen[2][1:] == [{"role": "user", "content": "Rhyme."}]
    if model is agents.OpenAIChatCompletionsModel:  # which does not send reasoning back
        del turns[0]["reasoning_content"]
    whole = [ASK, turns[0], result(sums[0], "3"), result(sums[1], "7"), turns[1], result(ask, "Time."), turns[3]]
    whole += [result(handoff, '{"assistant": "closer"}'), said("Ten."), ASK]
    assert [seen[i][1:] for i in (0, 1, 3, 4, 5)] == [whole[:length] for length in (1, 4, 6, 8, 10)]


@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_forces_a_tool_and_gets_a_typed_output(connect, script, model):
    script.replies = [said("", CALLS[1]), said('{"response": 12}')]
    tools = [agents.function_tool(lambda: "ok", name_override=name) for name in ("weather", "clock")]
    settings = agents.ModelSettings(tool_choice="clock", temperature=0, parallel_tool_calls=False)

    async def run():
        async with connect(openai.AsyncOpenAI) as client:
            policy = model("any", client)
            agent = agents.Agent("timer", model=policy, tools=tools, output_type=int, model_settings=settings)
            return await agents.Runner.run(agent, "Go")

    assert asyncio.run(run()).final_output == 12
    first, second = script.requests
    assert (len(first.tools), len(second.tools)) == (1, 2) and '"response"' in first.messages[0]["content"]


def test_streams_have_each_apis_events_in_order(connect, script, post):
    script.replies = [said("Look.", CALLS[0], reasoning="Hm.")]
    events = list(connect(openai.OpenAI).responses.create(model="any", input="Go", stream=True))
    part = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    expected = f"""created in_progress {part.format("reasoning_text")} {part.format("output_text")}
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed"""
    assert [event.type.removeprefix("response.") for event in events] == expected.split()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert [*deltas[:2], json.loads(deltas[2])] == ["Hm.", "Look.", CALLS[0]["function"]["arguments"]]

    block = "content_block_start content_block_delta content_block_stop"
    names = re.findall("^event: (.*)", post(MESSAGES, stream=True).text, re.MULTILINE)
    assert names == f"message_start {block} {block} message_delta message_stop".split()

    for include_usage in (False, True):
        response = post(CHAT, stream=True, stream_options={"include_usage": include_usage})
        *lines, done, end = response.text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        assert response.headers["content-type"].startswith("text/event-stream")
        chunks = [ChatCompletionChunk.model_validate_json(line.removeprefix("data: ")) for line in lines]
        assert [chunk for chunk in chunks if chunk.usage or not chunk.choices] == chunks[-1:] * include_usage


def test_replies_in_a_row_stay_apart(post, script):
    script.replies = [said("One."), said("", *CALLS), said("Three.")]
    outputs = [item for _ in range(3) for item in post(RESPONSES).json()["output"]]
    post(RESPONSES, input=[ASK, *outputs])
    assert script.requests[-1].messages == [ASK, *script.replies]


def test_custom_and_namespaced_tools_are_functions_to_the_model(connect, script):
    calls = [call("c1", "patch", input="*** a\n"), call("c2", "crm__find", city="Oslo"), call("c3", "patch", text=1)]
    script.replies = [said("", *calls)]
    find = {"type": "function", "name": "find", "parameters": SCHEMA}
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
    asked = {"model": "any", "tools": [patch, {"type": "namespace", "name": "crm", "description": "", "tools": [find]}]}
    client = connect(openai.OpenAI)
    with client.responses.stream(input="Go", **asked) as stream:
        custom, namespaced, misused = output = stream.get_final_response().output
    assert (custom.type, custom.input, misused.type) == ("custom_tool_call", "*** a\n", "function_call")
    assert (namespaced.namespace, namespaced.name) == ("crm", "find")
    done = {"type": "custom_tool_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "ok"}]}
    client.responses.create(input=[ASK, *output, done], tool_choice={"type": "function", "name": "crm.find"}, **asked)
    first, second = script.requests
    assert "a+" in first.tools[0]["function"]["parameters"]["properties"]["input"]["description"]
    assert second.messages == [ASK, said("", *calls), result(calls[0])]
    assert second.tools == (function("crm__find"),)


def test_stored_responses_belong_to_their_token_and_leave_with_it(endpoint, http, post, script):
    first = post(RESPONSES, instructions="Once.").json()
    post(RESPONSES, previous_response_id=first["id"], input="More")
    assert script.requests[-1].messages == [ASK, said("Hi"), {"role": "user", "content": "More"}]
    unstored = post(RESPONSES, store=False).json()["id"]
    assert post(RESPONSES, previous_response_id=unstored).json()["error"]["code"] == "previous_response_not_found"
    assert post(RESPONSES, input=[{"id": first["output"][0]["id"]}] * 2).json()["error"]["param"] == "input[1].id"

    other = Script()
    with endpoint.admit(other) as token:
        bodies = [{"previous_response_id": first["id"]}, {"input": [{"id": first["output"][0]["id"]}]}, {"input": "Go"}]
        sent = [http.post(f"{endpoint.base_url}/responses", json=b, headers={"x-api-key": token}) for b in bodies]
    assert [response.status_code for response in sent] == [400, 400, 200]
    reference = weakref.ref(other)
    del other
    gc.collect()
    assert reference() is None


def test_only_the_limit_and_the_stop_strings_reach_the_sampler(post, script):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief.", "cache_control": {}}]
    ignored = {"temperature": 2, "top_p": 0.1, "seed": 3, "model": "other", "logprobs": True, "unheard_of": [1]}
    developer = {"role": "developer", "content": parts}
    post(CHAT, messages=[developer, ASK], max_tokens=9, max_completion_tokens=5, stop="END", **ignored)
    post(MESSAGES, system=parts, max_tokens=5, stop_sequences=["END"], **ignored)
    assert post("messages/count_tokens", system=parts, max_tokens=5, stop=["END", ""]).json() == {"input_tokens": 42}
    post(RESPONSES, instructions="Be brief.", input="Go", max_output_tokens=5, stop="END", **ignored)
    assert script.requests == [ChatRequest([{"role": "system", "content": "Be brief."}, ASK], (), 5, ("END",))] * 4


def test_results_come_before_the_text_of_their_turn(post, script):
    use = {"type": "tool_use", "id": "c2", "name": "clock", "input": {}}
    outcome = {"type": "tool_result", "tool_use_id": "c2", "content": [{"type": "text", "text": "ok"}]}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [outcome, {"text": "Go"}]}]
    post(MESSAGES, messages=turns)
    assert script.requests[0].messages == [said("", CALLS[1]), result(CALLS[1]), ASK]


def test_thinking_blocks_go_only_to_clients_that_ask(post, script):
    script.replies = [said("Hi", reasoning="Hm.")]
    assert post(MESSAGES).json()["content"] == [{"type": "text", "text": "Hi"}]


def test_tool_choice_narrows_what_is_offered(post, script):
    flat = [{"type": "function"} | tool["function"] for tool in TOOLS]
    blocks = [{"name": t["name"], "description": t["description"], "input_schema": SCHEMA} for t in flat]
    nested, named = {"type": "function", "function": {"name": "clock"}}, {"type": "function", "name": "clock"}
    cases = [
        (CHAT, TOOLS, "none", "required", nested, {"type": "allowed_tools", "allowed_tools": {"tools": [nested]}}),
        (RESPONSES, flat, "none", "required", named, {"type": "allowed_tools", "tools": [named]}),
        (MESSAGES, blocks, {"type": "none"}, {"type": "any"}, *[{"type": "tool", "name": "clock"}] * 2),
    ]
    for route, tools, *choices in cases:
        for choice in choices:
            post(route, tools=tools, tool_choice=choice)
    assert [list(request.tools) for request in script.requests] == [[], TOOLS, TOOLS[1:], TOOLS[1:]] * 3


def test_a_schema_for_the_reply_is_shown_to_the_model(post, script):
    wanted = {"type": "json_schema", "name": "answer", "schema": SCHEMA}
    post(CHAT, response_format={"type": "json_schema", "json_schema": wanted})
    post(RESPONSES, text={"format": wanted})
    post(MESSAGES, output_config={"format": wanted}, system="Be brief.")
    post(CHAT, response_format={"type": "json_object"})
    (note, _), same, (joined, _), plain = (request.messages for request in script.requests)
    assert note["role"] == "system" and note["content"].endswith(json.dumps(SCHEMA))
    assert (same, joined["content"], plain) == ([note, ASK], f"Be brief.\n\n{note['content']}", [ASK])


def test_each_api_says_why_a_reply_ended(connect, script):
    client, claude = connect(openai.OpenAI), connect(anthropic.Anthropic)
    script.ending = {"finish_reason": "length"}
    assert client.chat.completions.create(model="any", messages=[ASK]).choices[0].finish_reason == "length"
    assert claude.messages.create(model="any", messages=[ASK], max_tokens=1).stop_reason == "max_tokens"
    *_, last = client.responses.create(model="any", input="Go", stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    script.ending = {"stop_string": "END"}
    with claude.messages.stream(model="any", messages=[ASK], max_tokens=1) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")


@pytest.mark.parametrize("route", ROUTES)
def test_a_response_depends_only_on_the_reply(post, script, route):
    script.replies, script.ending = [TURNS[3]], {"id": "same"}
    for stream in (False, True):
        first, second = (post(route, stream=stream).text for _ in range(2))
        assert first == second and not re.search(r"\d{9}", first)  # no Unix time either


def test_what_json_cannot_carry_is_replaced_so_that_the_turn_can_come_back(post, script):
    deep = json.loads("[" * 150 + "]" * 150)
    script.replies = [said("", call("c1", "f", text="a\ud800", number=float("nan"), deep=deep))]
    content = post(MESSAGES).json()["content"]
    assert (content[0]["input"]["text"], content[0]["input"]["number"]) == ("a\ufffd", None)
    assert post(MESSAGES, messages=[{"role": "assistant", "content": content}]).status_code == 200
    assert post(CHAT, messages=[post(CHAT).json()["choices"][0]["message"]]).status_code == 200
    assert post(RESPONSES, input=post(RESPONSES).json()["output"]).status_code == 200


def test_n_choices_are_sampled_in_turn_and_once(connect, script):
    script.replies = [said(text) for text in "abcdef"]
    create = connect(openai.OpenAI).chat.completions.create
    asked = {"model": "any", "messages": [ASK], "n": 3}
    first, retried = create(**asked), create(**asked, extra_headers={"x-stainless-retry-count": "1"})
    assert retried == first and (first.usage.prompt_tokens, first.usage.completion_tokens) == (11, 21)
    assert [choice.message.content for done in (first, create(**asked)) for choice in done.choices] == list("abcdef")


@pytest.mark.parametrize("kind", [openai.OpenAI, anthropic.Anthropic])
def test_a_client_that_times_out_leaves_its_call_running_and_marks_its_retry(connect, script, on_loop, kind):
    retried, finished = asyncio.Event(), asyncio.Event()

    async def slow():
        await retried.wait()
        finished.set()
        return said("Late")

    async def retry():
        retried.set()
        await finished.wait()
        return said("Late")

    script.replies = [slow, retry]
    client = connect(kind, timeout=0.2, max_retries=8)
    create = client.chat.completions.create if kind is openai.OpenAI else client.messages.create
    assert "Late" in create(model="any", messages=[ASK], max_tokens=1).to_json()
    assert script.requests[-1].is_retry
    create(model="any", messages=[ASK], max_tokens=1, timeout=60)
    assert not script.requests[-1].is_retry


def test_clients_find_the_routes_from_either_form_of_the_url(connect, endpoint):
    for url in (endpoint.base_url, endpoint.base_url.removesuffix("/v1")):
        client, claude = connect(openai.OpenAI, base_url=url), connect(anthropic.Anthropic, base_url=url)
        assert [model.id for sdk in (client, claude) for model in sdk.models.list()] == ["policy"] * 2
        assert client.responses.create(model="any", input="Go").output_text == "Hi"
        assert claude.beta.messages.count_tokens(model="any", messages=[ASK]).input_tokens == 42
    with pytest.raises(openai.NotFoundError, match="POST /v1/responses"):
        client.embeddings.create(model="any", input="Go")


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_each_apis_shape_and_is_not_retried(connect, script, stream):
    script.replies = [Refused("Too long.", "context_length_exceeded")]
    client, claude = connect(openai.OpenAI), connect(anthropic.Anthropic)
    for create, asked in [
        (client.chat.completions.create, {"messages": [ASK]}),
        (client.responses.create, {"input": "Go"}),
    ]:
        with pytest.raises(openai.BadRequestError, match="Too long") as raised:
            create(model="any", stream=stream, **asked)
        assert (raised.value.code, raised.value.type) == ("context_length_exceeded", "invalid_request_error")
    with pytest.raises(anthropic.BadRequestError, match="Too long") as raised:
        claude.messages.create(model="any", messages=[ASK], max_tokens=1, stream=stream)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert len(script.requests) == 3


@pytest.mark.parametrize(("error", "status"), [(KeyError("private"), 500), (asyncio.CancelledError(), 503)])
def test_a_session_that_fails_is_not_called_again(connect, script, error, status):
    script.replies = [error]
    with pytest.raises(openai.InternalServerError) as raised:
        connect(openai.OpenAI).responses.create(model="any", input="Go")
    assert (raised.value.status_code, len(script.requests)) == (status, 1) and "private" not in str(raised.value)


def test_a_token_works_only_inside_its_block(connect, endpoint, token):
    with endpoint.admit(Script()) as other:
        client, claude = connect(openai.OpenAI, api_key=other), connect(anthropic.Anthropic, api_key=other)
        assert other != token and client.models.list().data
    with pytest.raises(openai.AuthenticationError, match="not that of a running episode"):
        client.models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.messages.create(model="any", messages=[ASK], max_tokens=1)


def begin(endpoint, *headers):
    """A connection that has sent a call's headers, and none of its body."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(endpoint.base_url).port), timeout=60)
    connection.sendall("\r\n".join(["POST /v1/responses HTTP/1.1", "Host: here", *headers, "", ""]).encode())
    return connection


def admitted(endpoint, token):
    """A connection on which the endpoint is waiting for a body of 14 bytes."""
    connection = begin(endpoint, f"x-api-key: {token}", "Content-Length: 14", "Expect: 100-continue")
    assert connection.recv(100).startswith(b"HTTP/1.1 100")
    return connection


def status_of(connection):
    with connection, connection.makefile("rb") as stream:
        return int(stream.readline().split()[1])


def test_calls_are_refused_without_waiting_for_their_bodies(endpoint, token, script):
    key = f"Authorization: Bearer {token}"
    assert status_of(begin(endpoint, "Content-Length: 10")) == 401
    assert status_of(begin(endpoint, "Authorization: Bearer é", "Content-Length: 10")) == 401
    assert status_of(begin(endpoint, key, f"Content-Length: {LIMIT + 1}")) == 413
    assert status_of(begin(endpoint, key, "Content-Length: 10", "Content-Encoding: gzip")) == 400
    unfinished = begin(endpoint, key, "Transfer-Encoding: chunked")
    unfinished.sendall(b"%x\r\n%s\r\n" % (LIMIT + 1, b" " * (LIMIT + 1)))
    assert status_of(unfinished) == 413
    with endpoint.admit(script) as brief:
        late = admitted(endpoint, brief)
    late.sendall(b'{"input":"Go"}')
    assert (status_of(late), script.requests) == (401, [])


def test_a_client_that_sends_too_much_is_told_the_limit(connect, post):
    assert post(RESPONSES, raw='{"input": "Go"}'.ljust(LIMIT)).status_code == 200
    with pytest.raises(openai.APIStatusError, match=r"0\.25 MiB.*env\.endpoint\.max_request_mib") as raised:
        connect(openai.OpenAI).responses.create(model="any", input="x" * 2**24)
    assert raised.value.status_code == 413


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def called(arguments):
    return [{"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}]}]


BAD = [
    (CHAT, {"raw": "{"}, "body is not valid JSON"),
    (CHAT, {"raw": b"\xff{}"}, "body is not valid JSON"),
    (CHAT, {"raw": '{"n": ' + "9" * 5000 + "}"}, "body is not valid JSON"),
    (CHAT, {"raw": "[]"}, "body must be a JSON object"),
    (CHAT, {"raw": "[" * 200_000}, "nested more than 100 deep"),
    (CHAT, {"metadata": json.loads("[" * 100 + "]" * 100)}, "`metadata[0][0]"),
    (CHAT, {"raw": '{"top_p": 1e999}'}, "`top_p` must be a finite"),
    (CHAT, {"temperature": float("nan")}, "`temperature` must be a finite"),
    (CHAT, {"messages": user("\ud800")}, "`messages[0].content[0]` has a lone surrogate"),
    (CHAT, {"metadata": {"\ud800": 1}}, "`metadata.\ufffd` has a lone surrogate"),
    (CHAT, {"messages": called('{"a": "\\ud800"}')}, "`messages[0].tool_calls[0].function.arguments.a` has a lone"),
    (CHAT, {"messages": called("[1]")}, "function.arguments` must be a JSON object"),
    (CHAT, {"messages": []}, "`messages` must have"),
    (CHAT, {"messages": [{"role": "robot"}]}, "`messages[0].role` is 'robot'"),
    (CHAT, {"messages": user({"type": "image_url"})}, "`messages[0].content[0]` has type 'image_url'. Only text"),
    (CHAT, {"modalities": ["audio"]}, "`modalities[0]`"),
    (CHAT, {"functions": [{"name": "f"}]}, "`functions` is not supported. Use `tools`"),
    (CHAT, {"tool_choice": {"function": {"name": "f"}}}, "`tool_choice` names 'f', which is not in `tools`"),
    (CHAT, {"tools": [function("f" * 257)]}, "`tools[0].function.name` must have 1 to 256"),
    (CHAT, {"max_tokens": True}, "`max_tokens` must be an integer"),
    (CHAT, {"max_tokens": 0}, "`max_tokens` must be at least 1"),
    (CHAT, {"n": 129}, "`n` must be from 1 to 128"),
    (CHAT, {"stop": ["a"] * 65}, "`stop` may have at most 64"),
    (RESPONSES, {"input": None}, "`input` must be a string"),
    (RESPONSES, {"input": user({"type": "input_file"})}, "`input[0].content[0]` has type 'input_file'"),
    (RESPONSES, {"input": [{"type": "web_search_call"}]}, "`input[0]` has type 'web_search_call'"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "`tools[0]` has type 'web_search'. Hosted"),
    (RESPONSES, {"tools": [{"name": "f"}, {"name": "f", "type": "custom"}]}, "`tools[1]` is a second tool"),
    (RESPONSES, {"conversation": "conv_1"}, "`conversation` is not supported"),
    (MESSAGES, {"messages": user({"type": "tool_result", "content": [{"type": "image"}]})}, "has type 'image'"),
    (MESSAGES, {"messages": user({"type": "tool_use"})}, "which a message of role user cannot have"),
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools[0]` has type"),
]


def test_a_bad_request_is_refused_by_its_field(post, script):
    for route, fields, problem in BAD:
        response = post(route, **fields)
        assert (response.status_code, response.headers["x-should-retry"]) == (400, "false"), problem
        assert problem in response.json()["error"]["message"]
    assert script.requests == []


def variants(value):
    """`value` with each of its parts in turn replaced by each other kind of JSON."""
    yield from (other for other in (None, 1.5, "?", [[]], {"type": []}) if type(other) is not type(value))
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in variants(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:i], other, *value[i + 1 :]] for i in range(len(value)) for other in variants(value[i]))


@pytest.mark.parametrize("route", ROUTES)
def test_no_field_of_the_wrong_type_fails_the_server_or_reaches_the_session(post, script, route):
    script.replies = [said("Look.", CALLS[1], reasoning="Hm.")]
    reply, schema = post(route, thinking={"type": "adaptive"}).json(), {"schema": {}}
    if route == CHAT:
        body = {"messages": [reply["choices"][0]["message"], result(CALLS[1])], "tools": [function("clock", "", {})]}
        body |= {"tool_choice": {"function": {"name": "clock"}}, "response_format": {"json_schema": schema}, "n": 1}
    elif route == RESPONSES:
        done = {"type": "function_call_output", "call_id": "c2", "output": "ok"}
        tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}]
        body = {"input": [*reply["output"], done], "tools": tools, "previous_response_id": reply["id"]}
        body |= {"tool_choice": {"type": "custom", "name": "n.f"}, "text": {"format": schema}, "instructions": "Be."}
    else:
        turns = [
            {"role": "assistant", "content": reply["content"]},
            *user({"type": "tool_result", "tool_use_id": "c2"}),
        ]
        body = {"messages": turns, "tools": [{"name": "f", "input_schema": {}}], "system": "Be.", "thinking": {}}
        body |= {"tool_choice": {"type": "tool", "name": "f"}, "output_config": {"format": schema}}
    body |= {"stream": True, "stop": ["END"], "max_tokens": 1}
    assert post(route, **body).status_code == 200
    assert {post(route, raw=json.dumps(variant)).status_code for variant in variants(body)} == {200, 400}
    for request in script.requests:
        for message in request.messages:
            assert all(isinstance(value, str) for key, value in message.items() if key != "tool_calls")
            for made in message.get("tool_calls", ()):
                assert [type(value) for value in (made["id"], *made["function"].values())] == [str, str, dict]


def test_1024_episodes_wait_at_once(endpoint):
    scripts, everyone = [Script() for _ in range(1024)], asyncio.Barrier(1024)
    with ExitStack() as stack:
        connections = []
        for i, script in enumerate(scripts):

            async def reply(i=i):
                await everyone.wait()
                return said(str(i))

            script.replies, body = [reply], json.dumps({"input": str(i)})
            key = f"x-api-key: {stack.enter_context(endpoint.admit(script))}"
            connections.append(
                stack.enter_context(begin(endpoint, key, f"Content-Length: {len(body)}", "Connection: close"))
            )
            connections[-1].sendall(body.encode())
        for i, (script, connection) in enumerate(zip(scripts, connections, strict=True)):
            with connection.makefile("rb") as stream:
                response = json.loads(stream.read().partition(b"\r\n\r\n")[2])
            assert response["output"][0]["content"][0]["text"] == script.requests[0].messages[0]["content"] == str(i)


def test_closing_ends_waiting_calls_and_frees_the_port_at_once(on_loop, script, caplog):
    entered = threading.Event()

    async def never():
        entered.set()
        await asyncio.Event().wait()

    script.replies = [never]
    first = Endpoint(EndpointConfig(), "policy", "127.0.0.1")
    on_loop(first.start())
    config = EndpointConfig(port=urlsplit(first.base_url).port)
    with pytest.raises(BadInput, match=rf"env\.endpoint: cannot listen .* port {config.port}.*in use"):
        on_loop(Endpoint(config, "policy", "127.0.0.1").start())
    with first.admit(script) as token:
        waiting, stalled = admitted(first, token), admitted(first, token)
        waiting.sendall(b'{"input":"Go"}')
        assert entered.wait(60)
        on_loop(first.close())
    assert (status_of(waiting), status_of(stalled), caplog.records) == (503, 503, [])
    second = Endpoint(config, "policy", "127.0.0.1")
    on_loop(second.start())
    assert status_of(begin(second, "Content-Length: 0")) == 401
    on_loop(second.close())


def test_a_bad_host_is_bad_input(on_loop):
    endpoint = Endpoint(
        EndpointConfig(host="x" * 64), "policy", "127.0.0.1"
    )  # too long for a name: nothing is looked up
    with pytest.raises(BadInput, match=r"env\.endpoint\.host"):
        on_loop(endpoint.start())
    on_loop(endpoint.close())


def test_on_every_interface_the_url_has_the_nodes_address_and_the_process_is_left_alone():
    def state():
        loggers = map(logging.getLogger, ("", "uvicorn", "uvicorn.error", "uvicorn.access"))
        return signal.getsignal(signal.SIGTERM), [(log.level, log.propagate, list(log.handlers)) for log in loggers]

    async def serve():
        before = state()
        endpoint = Endpoint(EndpointConfig(host="0.0.0.0"), "policy", "127.0.0.2")
        await endpoint.start()
        during = state()
        await endpoint.close()
        assert during == before and re.fullmatch(r"http://127\.0\.0\.2:\d+/v1", endpoint.base_url)

    asyncio.run(serve())
