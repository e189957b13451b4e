"""Stop strings. Every backend uses this one matcher, so they agree on where a reply ends."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from stepwell.environments.tokenizer import load_tokenizer


class StopStrings:
    """Special tokens count as the text that they are written with. The prompt does not count."""

    def __init__(self, model_dir: Path, strings: Sequence[str]) -> None:
        self.strings = strings
        self._model_dir = model_dir

    def end(self, ids: Sequence[int], more: tuple[str, ...] = ()) -> bool:
        """Whether the last token completes one of the strings or of `more`, given that no earlier token did."""
        strings = (*self.strings, *more)
        if not strings:
            return False
        # A token has at least one byte. One more is read because decoding may drop a leading space.
        window = max(len(string.encode()) for string in strings) + 1
        text = self._tokenizer.decode(list(ids[-window:]), clean_up_tokenization_spaces=False)
        return any(string in text for string in strings)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model_dir)
