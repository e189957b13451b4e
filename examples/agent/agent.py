"""A front-desk agent that looks a person up before it answers. It knows nothing of stepwell."""

import openai


def look_up(query: str, directory: dict[str, str]) -> str:
    found = [name for name in directory if name in query]
    return f"{found[0]}: {directory[found[0]]}" if len(found) == 1 else "Nobody found."


def run(base_url: str, api_key: str, model: str, prompt: str, directory: dict[str, str]) -> str:
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": "Answer briefly."}]

    def ask(text: str) -> str:
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        messages.append({"role": "assistant", "content": reply.content})
        return reply.content or ""

    query = ask(f"{prompt} First, name the person to look up.")
    return ask(f"{look_up(query, directory)} Now answer the question.")
