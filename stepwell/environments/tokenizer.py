"""The one place that loads a tokenizer. It needs only transformers, so backends may import it."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer


def load_tokenizer(model_dir: Path) -> Any:
    # With tekken.json in the folder and mistral-common installed, transformers would otherwise choose a class that
    # has no chat template, takes special tokens for plain text, and saves no tokenizer.json.
    return AutoTokenizer.from_pretrained(model_dir, mistral_format=False)
