"""Plays one episode against an OpenEnv server. A WebSocket is a session, with an environment of its own."""

import json
import os

import httpx
from websockets.asyncio.client import ClientConnection, connect

MAX_TURNS = 3
_http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None), trust_env=False)


async def play(base_url: str, api_key: str, model: str, messages: list[dict], task: int) -> float:
    """`task` is a column of the row. As the environment's seed, it gives a group's episodes the same game."""
    url = os.environ.get("OPENENV_URL", "ws://127.0.0.1:8765/ws")
    try:
        session = await connect(url, proxy=None, ping_interval=None)
    except OSError as error:
        raise ConnectionError(f"no OpenEnv server at {url}. Start server.py, or set OPENENV_URL.") from error
    async with session:
        result, total = await _ask(session, "reset", {"seed": task}), 0.0
        messages = [*messages[:-1], {"role": "user", "content": f"{messages[-1]['content']}\n{_as_text(result)}"}]
        for _ in range(MAX_TURNS):
            response = await _http.post(
                f"{base_url}/chat/completions",
                headers={"Authorization": f"Bearer {api_key}"},
                json={"model": model, "messages": messages},
            )
            reply = response.raise_for_status().json()["choices"][0]["message"]
            result = await _ask(session, "step", _as_action(reply["content"] or ""))
            total += result["reward"] or 0.0
            if result["done"]:
                break
            messages += [reply, {"role": "user", "content": _as_text(result)}]
    return total


# For another environment, change these two. The server's /schema lists its fields.
def _as_action(reply: str) -> dict:
    return {"message": reply}


def _as_text(result: dict) -> str:
    return result["observation"]["text"]


async def _ask(session: ClientConnection, kind: str, data: dict) -> dict:
    await session.send(json.dumps({"type": kind, "data": data}))
    answer = json.loads(await session.recv())
    if answer["type"] == "error":
        raise RuntimeError(f"the OpenEnv server refused {kind}: {answer['data']}")
    return answer["data"]
