"""The tools, environments and agent of episodes.py."""

import asyncio
import os
import random
import time
from pathlib import Path

import openai


def wait(seconds: int) -> str:
    """Waits."""
    time.sleep(seconds)
    return "ok"


async def pause(seconds: int) -> str:
    """Waits."""
    await asyncio.sleep(seconds)
    return "ok"


class SlowTail:
    """Three steps of 1 s. In one episode of 16 they take 10 s each."""

    def reset(self) -> None:
        with Path(os.environ["EPISODE_COUNTER"]).open("ab", buffering=0) as counter:
            counter.write(b".")
            self.seconds = 10 if counter.tell() % 16 == 0 else 1

    def step(self, reply: str) -> tuple[str, float, bool]:
        time.sleep(self.seconds)
        return "Say it once more.", 0.0, False


class Endless:
    def reset(self) -> None:
        pass

    def step(self, reply: str) -> tuple[str, float, bool]:
        return "Say it once more.", 0.0, False


async def hesitant_agent(base_url: str, api_key: str, model: str, messages: list[dict]) -> str:
    """One call, and then two at once that both go on from it."""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(history: list[dict]) -> list[dict]:
            await asyncio.sleep(random.random())
            reply = await client.chat.completions.create(model=model, messages=history)
            return [*history, {"role": "assistant", "content": reply.choices[0].message.content}]

        first = await ask(messages)
        ends = await asyncio.gather(*(ask([*first, {"role": "user", "content": text}]) for text in ("Sure?", "Why?")))
        return " ".join(end[-1]["content"] for end in ends)
