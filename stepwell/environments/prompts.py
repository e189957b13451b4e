"""Converts between messages, text and token ids. Importing this imports torch, so the driver never does."""

import copy
import json
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from stepwell.configs.policy import TokenizerConfig
from stepwell.environments.chat_template import ChatTemplate
from stepwell.environments.messages import Messages
from stepwell.environments.tokenizer import has_only_tekken, load_tokenizer
from stepwell.environments.tool_calls.reply import MALFORMED_NAME, ParsedReply, ToolCall
from stepwell.errors import BadInput

CHUNK_CHARS = 2**16
"""The most characters to tokenise before it is known that they are needed. Tokenising takes 250 bytes each."""
_LONGEST_EXACT = 32 * CHUNK_CHARS
"""The most characters to tokenise at once. A longer text whose estimate is near the limit counts as too long."""
_TOKENS_PER_CUT = 16
"""An upper bound on how much one chunk boundary changes a text's token count."""
_MARKUP = re.compile(r"</?(think|answer|tool_call)>|\[/?THINK\]")
_TOOL_INSTRUCTIONS = (
    "You can use these tools:\n{}\nTo use one, write <tool_call>"
    '{{"name": "...", "arguments": {{...}}}}</tool_call> and stop. You then get its result.'
)


class Prompter:
    def __init__(
        self,
        model_dir: Path,
        settings: TokenizerConfig,
        tools: Sequence[dict[str, Any]] = (),
        today: date | None = None,
    ) -> None:
        """`today` is the date that the chat template is told."""
        self._tokenizer = load_tokenizer(model_dir)
        self._tools, arguments = list(tools), dict[str, Any](settings.chat_template_kwargs)
        if settings.chat_template:
            self._tokenizer.chat_template = None if settings.chat_template == "none" else settings.chat_template
        elif not self._tokenizer.chat_template and has_only_tekken(model_dir):
            raise BadInput(
                f"policy.model_name: {model_dir} has tekken.json but no chat template. Install mistral-common, which "
                "derives one, or set policy.tokenizer.chat_template to a template's text or to none."
            )
        template = str(self._tokenizer.chat_template or "")
        if settings.chat_template not in (None, "none") and "messages" not in template:
            raise BadInput("policy.tokenizer.chat_template: give a Jinja template's text, which reads `messages`.")
        if unused := [name for name in arguments if not re.search(rf"\b{re.escape(name)}\b", template)]:
            raise BadInput(f"policy.tokenizer.chat_template_kwargs: the chat template does not read {unused[0]}.")
        self._knows_tools = bool(re.search(r"\btools\b", template))
        arguments |= {"tools": self._tools} if tools and self._knows_tools else {}
        self._arguments, self._today = arguments, today or date.today()
        self._template = ChatTemplate(self._tokenizer, arguments, self._today)
        self.end_ids = _end_ids(model_dir) | ({self._tokenizer.eos_token_id} - {None})
        """Every end-of-sequence token of the model or its tokenizer."""
        special = {i: token.content for i, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        self._markup_ids = {i for i, text in special.items() if _MARKUP.fullmatch(text)}
        self._hidden_ids = {*special, *self._tokenizer.all_special_ids} - self._markup_ids

    def render(self, prompt: str | Messages, system_prompt: str | None) -> str:
        """Applies the chat template. A final assistant message is left open, for the model to continue."""
        return self._template.render(self._messages(prompt, system_prompt))

    def reply_prefix(self, prompt: str | Messages, system_prompt: str | None) -> str:
        """The start of the assistant's turn that `render` gives: what the template opens, and the prompt's own."""
        return self._template.reply_prefix(self._messages(prompt, system_prompt))

    def with_tools(self, tools: Sequence[dict[str, Any]]) -> "Prompter":
        other = copy.copy(self)
        other._tools = list(tools)
        arguments = self._arguments | ({"tools": list(tools) or None} if self._knows_tools else {})
        other._template = ChatTemplate(self._tokenizer, arguments, self._today)
        return other

    def encode_chat(self, messages: Messages) -> tuple[str, list[int]]:
        text = self.render(messages, None)
        return text, self.encode([text])[0]

    def check_tool_calls(self) -> None:
        if any(tool["function"]["name"] not in self.render("?", None) for tool in self._tools):
            raise BadInput("policy.tokenizer.chat_template: the template leaves the tools out. Give another.")

    def parse(self, ids: list[int], prompt_ids: Sequence[int]) -> ParsedReply:
        text, calls = self.decode(ids), []
        pattern = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
        is_bare = text.lstrip().startswith('{"name"')
        for body in (pattern.findall(text) or [text] * is_bare) if self._tools else []:
            try:
                call = json.loads(body)
                arguments = call.get("arguments", call.get("parameters", {}))
                arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
                calls.append(ToolCall(str(call["name"]), arguments))
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                error = 'Error: a call is JSON, such as {"name": "...", "arguments": {...}}.'
                calls.append(ToolCall(MALFORMED_NAME, {}, error, body))
        return ParsedReply(("" if is_bare else pattern.sub("", text).strip()) if calls else text, "", calls)

    def continuation(self, reply: dict[str, Any], answer: Messages, last_id: int, room: int) -> list[int] | None:
        """The token ids between a reply that ended with `last_id` and the next reply.

        None if it takes `room` tokens or more. No earlier text is tokenised again.
        """
        if not self._knows_tools:
            texts = [
                f"<tool_response>{m['content']}</tool_response>" if m["role"] == "tool" else m["content"]
                for m in answer
            ]
            answer = [{"role": "user", "content": "\n".join(texts)}]
        if (found := self._template.after_reply(answer)) is None:
            raise BadInput("policy.tokenizer.chat_template: the template leaves earlier replies out. Give another.")
        text = found + ("" if self._tokenizer.chat_template else "\n\n")
        if len(text) > CHUNK_CHARS and self._estimate_length(text, room + 2) > room + 1:
            return None
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        ids = ids[1:] if ids[:1] == [last_id] and last_id in self.end_ids else ids
        return ids if len(ids) < room else None

    def lengths(self, texts: list[str], limit: int) -> list[int]:
        """Token counts. Past `CHUNK_CHARS`, a count may be an estimate, but is on the right side of `limit`."""
        short = [text for text in texts if len(text) <= CHUNK_CHARS]
        exact = map(len, self.encode(short) if short else [])
        return [next(exact) if len(text) <= CHUNK_CHARS else self._estimate_length(text, limit) for text in texts]

    def encode(self, texts: list[str]) -> list[list[int]]:
        # A chat template writes its own BOS. Only bare text needs the tokenizer's, and never its EOS.
        encoded: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        bos = [self._tokenizer.bos_token_id]
        if self._tokenizer.chat_template or self._tokenizer("a").input_ids[:1] != bos:
            return encoded
        return [ids if ids[:1] == bos else bos + ids for ids in encoded]

    def decode(self, ids: list[int]) -> str:
        """Drops special tokens, except those that rewards and tools look for, such as `</think>`."""
        has_markup = not self._markup_ids.isdisjoint(ids)
        ids = [i for i in ids if i not in self._hidden_ids] if has_markup else ids
        return str(self._tokenizer.decode(ids, skip_special_tokens=not has_markup, clean_up_tokenization_spaces=False))

    def _estimate_length(self, text: str, limit: int) -> int:
        tokens = margin = 0
        for start in range(0, len(text), CHUNK_CHARS):
            tokens, margin = tokens + len(self.encode([text[start : start + CHUNK_CHARS]])[0]), margin + _TOKENS_PER_CUT
            if tokens - margin >= limit:
                return tokens * len(text) // min(start + CHUNK_CHARS, len(text))
        if tokens + margin < limit:
            return tokens
        return len(self.encode([text])[0]) if len(text) <= _LONGEST_EXACT else tokens + margin

    def _messages(self, prompt: str | Messages, system_prompt: str | None) -> Messages:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if messages[0]["role"] == "system":
            system_prompt, messages = messages[0]["content"], messages[1:]
        if self._tools and not self._knows_tools:
            listed = "\n".join(json.dumps(tool["function"]) for tool in self._tools)
            system_prompt = "\n\n".join(filter(None, [system_prompt, _TOOL_INSTRUCTIONS.format(listed)]))
        return [{"role": "system", "content": system_prompt}] * (system_prompt is not None) + messages


def _end_ids(model_dir: Path) -> set[int]:
    ids: set[int] = set()
    for file in (model_dir / "config.json", model_dir / "generation_config.json"):
        named = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
        ids.update([named] if isinstance(named, int) else named or [])
    return ids
