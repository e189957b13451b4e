"""The OpenEnv example, against the real package in an environment of its own."""

import asyncio
import json
import os
import random
import runpy
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import psutil
import pytest

from stepwell.configs.loader import load_recipe

EXAMPLE = Path(__file__).parents[3] / "examples/openenv"


@pytest.fixture
def server(monkeypatch):
    """Started by the command in the recipe's comment."""
    if not shutil.which("uv"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs uv on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = shlex.split((EXAMPLE / "recipe.yaml").read_text().splitlines()[1].strip("# &"))
    monkeypatch.setenv("OPENENV_URL", f"ws://127.0.0.1:{port}/ws")
    with subprocess.Popen([*command, str(port)], cwd=EXAMPLE.parents[1]) as process:
        try:
            while not _is_up(port):
                assert process.poll() is None
                time.sleep(0.2)
            yield
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()


def _is_up(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def agent_with(model):
    play = runpy.run_path(load_recipe(EXAMPLE / "recipe.yaml").env.agent.rpartition(":")[0])["play"]
    play.__globals__["_http"] = httpx.AsyncClient(transport=httpx.MockTransport(model))
    return lambda task: play("http://127.0.0.1/v1", "key", "model", [{"role": "user", "content": "Play."}], task)


@pytest.mark.extended
def test_many_episodes_at_once_each_have_a_session_and_give_it_back(server):
    everyone = asyncio.Barrier(64)

    async def bisecting_model(request):
        hints = tuple(each["content"] for each in json.loads(request.content)["messages"][2::2])
        if not hints:
            await everyone.wait()
        guess = 5 + sum(size if hint == "Higher." else -size for size, hint in zip((2, 1), hints, strict=False))
        return httpx.Response(200, json={"choices": [{"message": {"role": "assistant", "content": str(guess)}}]})

    async def rounds():
        play = agent_with(bisecting_model)
        return [await asyncio.gather(*map(play, range(64))) for _ in range(5)]  # more in all than the server holds

    by_secret = {5: 1, 3: 1.2, 7: 1.2, 2: 1.4, 4: 1.4, 6: 1.4, 8: 1.4, 1: 0.6, 9: 0.6}
    expected = [by_secret[random.Random(task).randint(1, 9)] for task in range(64)]
    assert asyncio.run(rounds()) == [pytest.approx(expected)] * 5


def test_without_a_server_the_agent_says_how_to_start_one(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENENV_URL", f"ws://127.0.0.1:{unused.getsockname()[1]}/ws")
        with pytest.raises(ConnectionError, match=r"Start server\.py"):
            asyncio.run(agent_with(None)(0))
