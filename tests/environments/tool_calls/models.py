"""Real chat templates over a byte-level tokenizer, and the templates' own rendering as the reference."""

import importlib.util
import re
from datetime import date
from pathlib import Path

from transformers import AutoTokenizer

from stepwell.configs.policy import TokenizerConfig
from stepwell.environments.prompts import Prompter
from tests.tiny import tiny_tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MARKER = re.compile(
    r"<\|[^\s<>'\"]+>|<[a-z_]+\|>|<\|\"\|>|<｜[^<>｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant|end_of_turn)>"
)
PARAMETERS = {
    "city": {"type": "string", "description": "Où"},
    "days": {"type": "integer", "description": "How many."},
    "code": {"type": "string", "description": "A postal code."},
    "metric": {"type": "boolean", "description": "Which units."},
    "hours": {"type": "array", "items": {"type": "number"}, "description": "When."},
}
WEATHER = {"name": "weather", "description": "天气", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = {"city": "São Paulo, 東京", "days": 3, "code": "123", "metric": True, "hours": [1, 2.5]}
QUESTION = {"role": "user", "content": "Is <think> a tag, and is it warm?"}


def calling(*arguments, **fields):
    calls = [
        {"id": f"callid00{i}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for i, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def results(*texts):
    return [
        {"role": "tool", "content": text, "name": "weather", "tool_call_id": f"callid00{i}"}
        for i, text in enumerate(texts)
    ]


class Model:
    def __init__(self, folder, template, special=True, tools=TOOLS, markers=(), response_template=None):
        """`template` is a name of trl's or a template's text. With `special`, its markers are special tokens."""
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
        if special:
            found = {*MARKER.findall(tokenizer.chat_template), *markers}
            tokenizer.add_tokens(sorted(found), special_tokens=True)
        tokenizer.response_template = response_template
        tokenizer.save_pretrained(folder)
        self.tokenizer, self.tools = AutoTokenizer.from_pretrained(folder), tools
        self.prompter = Prompter(folder, TokenizerConfig(), tools, date.today())

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def rendered(self, messages):
        options = {"tools": self.tools or None, "tokenize": False, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template(messages, **options)

    def parse(self, text, messages=(QUESTION,)):
        return self.prompter.parse(self.encode(text), self.prompter.encode_chat(list(messages))[1])
