"""Keeps the text of special tokens plain where a tool or an environment wrote it, so that it cannot end a turn."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

_ESCAPE = "esc3b9f6a"  # letters and digits are unchanged by any template's quoting
_ESCAPED = re.compile(rf"({_ESCAPE}\d+x)")
_BOUNDARY = "\ufdd0\ufdef\ufdd1"  # noncharacters


class PlainText:
    """Text is escaped before the chat template renders it, and restored when the rendered text is tokenised."""

    def __init__(self, tokenizer: Any, special: Mapping[int, str]) -> None:
        self._tokenizer, self._special = tokenizer, special
        texts = sorted({_ESCAPE, *special.values()}, key=lambda text: (-len(text), text))
        self._escapes = {text: f"{_ESCAPE}{number}x" for number, text in enumerate(texts)}
        self._originals = {escaped: text for text, escaped in self._escapes.items()}

    def escape(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # tokenizers refuse lone surrogates
        return self._pattern.sub(lambda found: self._escapes[found[0]], text)

    def restore(self, text: str) -> str:
        return _ESCAPED.sub(lambda found: self._originals.get(found[0], found[0]), text)

    def encode(self, text: str) -> list[int]:
        """The ids of the restored text, in which only what was not escaped gives special tokens."""
        if _ESCAPE not in text:
            return self._encode(text)
        if not self._tokenizer.is_fast:  # no offsets
            pieces = _ESCAPED.split(text)
            return [i for n, piece in enumerate(pieces) for i in self._encode(self.restore(piece), as_text=n % 2 == 1)]
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # Added tokens cut a text into runs that are tokenised independently, so a run can be replaced.
        ids, run, run_start = list[int](), list[int](), 0
        for i, (start, end) in [*zip(encoded.input_ids, encoded.offset_mapping, strict=True), (-1, (len(text), 0))]:
            if i >= 0 and i not in self._boundaries:
                run.append(i)
                continue
            piece = text[run_start:start]
            ids += [*(self._encode_run(self.restore(piece), run_start == 0) if _ESCAPE in piece else run), i]
            run, run_start = [], end
        return ids[:-1]

    def _encode(self, text: str, as_text: bool = False) -> list[int]:
        options = {"split_special_tokens": True} if as_text else {}
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False, **options).input_ids)

    def _encode_run(self, text: str, is_first: bool) -> list[int]:
        # After an added token, SentencePiece does not add the space that it puts before a whole text.
        ids = self._bare.encode(text).ids if is_first else self._bare.encode(_BOUNDARY + text).ids[1:]
        spelled = {  # a vocabulary may hold a special token as an ordinary piece too
            i: [piece.id for letter in self._special[i] for piece in self._bare.model.tokenize(letter)]
            for i in self._special.keys() & set(ids)
            if self._special[i] in text
        }
        return [each for i in ids for each in spelled.get(i, [i])]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._escapes)))

    @cached_property
    def _boundaries(self) -> set[int]:
        return set(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _bare(self) -> Tokenizer:
        """The tokenizer without its added tokens. `split_special_tokens` would change it for every thread."""
        backend = self._tokenizer.backend_tokenizer
        bare = Tokenizer(backend.model)
        bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        bare.add_special_tokens([_BOUNDARY])
        return bare
