"""Stop strings. Every backend uses this one matcher, so they agree on where a reply ends."""

from collections.abc import Sequence
from pathlib import Path

from stepwell.environments.tokenizer import load_tokenizer


class StopStrings:
    """Special tokens count as the text that they are written with. The prompt does not count."""

    def __init__(self, model_dir: Path, strings: Sequence[str]) -> None:
        self.strings = strings
        if strings:
            self._tokenizer = load_tokenizer(model_dir)
            # A token has at least one byte. One more is read because decoding may drop a leading space.
            self._window = max(len(string.encode()) for string in strings) + 1

    def end(self, ids: Sequence[int]) -> bool:
        """Whether the last token completes a string, given that no earlier one did."""
        if not self.strings:
            return False
        text = self._tokenizer.decode(list(ids[-self._window :]), clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)
