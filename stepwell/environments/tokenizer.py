"""The one place that loads a tokenizer. It needs only transformers, so backends may import it."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

_TEKKEN = "tekken.json"


def load_tokenizer(model_dir: Path) -> Any:
    if has_only_tekken(model_dir):  # AutoTokenizer would give it no chat template, no BOS and no EOS
        from transformers.integrations.mistral import convert_tekken_tokenizer  # type: ignore[attr-defined]

        converted: Any = convert_tekken_tokenizer(str(model_dir / _TEKKEN))
        converted.add_bos_token = True
        return converted
    # With tekken.json in the folder and mistral-common installed, transformers would otherwise choose a class that
    # has no chat template, takes special tokens for plain text, and saves no tokenizer.json.
    tokenizer = AutoTokenizer.from_pretrained(model_dir, mistral_format=False)
    of_processor = model_dir / "chat_template.json"
    if not tokenizer.chat_template and of_processor.is_file():
        tokenizer.chat_template = json.loads(of_processor.read_bytes())["chat_template"]
    return tokenizer


def has_only_tekken(model_dir: Path) -> bool:
    """Whether the tokenizer is in Mistral's own format alone. Its template then comes from mistral-common."""
    return (model_dir / _TEKKEN).is_file() and not (model_dir / "tokenizer_config.json").is_file()
