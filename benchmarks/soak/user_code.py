"""The reward and the agents of the soak's runs. An agent makes two calls, with pauses of random length."""

import asyncio
import json
import random
import time
import urllib.request


def score(completion_ids):
    """It differs within nearly every group, so that every step moves the weights."""
    return sum(completion_ids) % 101 / 100


def agent(base_url, api_key, model, messages):
    """Gets a runner to itself."""
    for question in ("Sure?", "Why?"):
        time.sleep(random.random() / 20)
        body = json.dumps({"model": model, "messages": messages}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
            reply = json.load(response)["choices"][0]["message"]["content"]
        messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": question}]
    return reply


async def async_agent(base_url, api_key, model, messages):
    """Shares one runner with all other episodes."""
    return await asyncio.to_thread(agent, base_url, api_key, model, messages)
