"""Between text and token ids. Importing this imports torch, so the driver never does."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from stepwell.configs.policy import Tokenizer
from stepwell.environments.rows import Messages
from stepwell.errors import BadInput

_REPLY = "(the reply)"
_HOW_TO_CALL = (
    "You can use these tools:\n{}\nTo use one, write <tool_call>"
    '{{"name": "...", "arguments": {{...}}}}</tool_call> and stop. You then get its result.'
)


class Prompter:
    def __init__(self, model_dir: Path, settings: Tokenizer, tools: Sequence[dict[str, Any]] = ()) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model_dir)
        self._tools, self._arguments = list(tools), dict[str, Any](settings.chat_template_kwargs)
        if settings.chat_template:
            self._tokenizer.chat_template = None if settings.chat_template == "none" else settings.chat_template
        template = str(self._tokenizer.chat_template or "")
        if settings.chat_template not in (None, "none") and "messages" not in template:
            raise BadInput("policy.tokenizer.chat_template: give a Jinja template's text, which reads `messages`.")
        if unused := [name for name in self._arguments if not re.search(rf"\b{re.escape(name)}\b", template)]:
            raise BadInput(f"policy.tokenizer.chat_template_kwargs: the chat template does not read {unused[0]}.")
        self._knows_tools = bool(re.search(r"\btools\b", template))
        self._arguments |= {"tools": self._tools} if tools and self._knows_tools else {}
        self.end_ids = _end_ids(model_dir) | ({self._tokenizer.eos_token_id} - {None})
        """Every token that the model or its tokenizer calls an end."""

    def render(self, prompt: str | Messages, system_prompt: str | None) -> str:
        """Through the chat template. A model without one gets the messages' text, paragraph by paragraph."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if messages[0]["role"] == "system":
            system_prompt, messages = messages[0]["content"], messages[1:]
        if self._tools and not self._knows_tools:
            listed = "\n".join(json.dumps(tool["function"]) for tool in self._tools)
            system_prompt = "\n\n".join(filter(None, [system_prompt, _HOW_TO_CALL.format(listed)]))
        return self._apply([{"role": "system", "content": system_prompt}] * (system_prompt is not None) + messages)

    def continuation(self, answer: Messages, last_id: int) -> list[int]:
        """What stands between a reply that ended with `last_id` and the next. No earlier text is tokenised again."""
        if not self._knows_tools:
            texts = [
                f"<tool_response>{m['content']}</tool_response>" if m["role"] == "tool" else m["content"]
                for m in answer
            ]
            answer = [{"role": "user", "content": "\n".join(texts)}]
        text = self._apply([{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}, *answer])
        if _REPLY not in text:
            raise BadInput("policy.tokenizer.chat_template: the template leaves earlier replies out. Give another.")
        text = text.partition(_REPLY)[2] + ("" if self._tokenizer.chat_template else "\n\n")
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return ids[1:] if ids[:1] == [last_id] and last_id in self.end_ids else ids

    def encode(self, texts: list[str]) -> list[list[int]]:
        # A chat template writes its own BOS. Only bare text needs the tokenizer's, and never its EOS.
        encoded: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        bos = [self._tokenizer.bos_token_id]
        if self._tokenizer.chat_template or self._tokenizer("a").input_ids[:1] != bos:
            return encoded
        return [ids if ids[:1] == bos else bos + ids for ids in encoded]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _apply(self, messages: Messages) -> str:
        if not self._tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        arguments = {"tokenize": False, "add_generation_prompt": True, **self._arguments}
        return str(self._tokenizer.apply_chat_template(messages, **arguments))


def _end_ids(model_dir: Path) -> set[int]:
    ids: set[int] = set()
    for file in (model_dir / "config.json", model_dir / "generation_config.json"):
        named = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
        ids.update([named] if isinstance(named, int) else named or [])
    return ids
