"""A translation in progress: the NeMo RL settings that are left, the stepwell settings so far, and the notes."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from stepwell.configs.nemo.tables import HARMLESS
from stepwell.configs.secrets import redact


@dataclass(frozen=True)
class Note:
    """A setting that has no equivalent."""

    text: str
    changes_training: bool


@dataclass
class Draft:
    file: Path
    kind: str
    """NeMo RL's section for the algorithm."""
    theirs: dict[str, Any]
    """NeMo RL's settings, by dotted key. Each is removed once it is translated, so that none is lost unnoticed."""
    ours: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """stepwell's settings, by dotted key. Each value is paired with the NeMo RL key that it came from."""
    notes: list[Note] = field(default_factory=list)

    @property
    def is_offline(self) -> bool:
        return self.kind in ("sft", "dpo")

    def take(self, key: str, default: Any = None) -> Any:
        value = self.theirs.pop(key, None)
        return default if value is None else value

    def take_section(self, key: str) -> dict[str, Any]:
        whole = self.take(key, {})  # one that is null, or interpolated as a whole, stands under its own key
        inside = [name for name in self.theirs if name.startswith(f"{key}.")]
        return dict(whole) | {name.removeprefix(f"{key}."): self.theirs.pop(name) for name in inside}

    def skip_section(self, key: str, reason: str) -> None:
        """Drops a section that has no effect in NeMo RL either."""
        if self.take(key) or self.take_section(key):
            self.notes.append(Note(f"{key} = ...: {reason}", changes_training=False))

    def put(self, key: str, value: Any, origin: str = "") -> None:
        if value is not None:
            self.ours[key] = value, origin or key

    def get(self, key: str, default: Any) -> Any:
        return self.ours[key][0] if key in self.ours else default

    def note(self, key: str, value: Any, reason: str = "", *, changes_training: bool | None = None) -> None:
        """Unless told, a setting changes training if it is on, and not known to be harmless."""
        if changes_training is None:
            changes_training = bool(value) and not any(fnmatchcase(key, pattern) for pattern in HARMLESS)
        shown = redact({key: value})[key]
        text = f"{key} = {shown!r:.100}" + (f": {reason}" if reason else "")
        self.notes.append(Note(" ".join(text.split()), changes_training))

    def find(self, path: str) -> Path | None:
        """NeMo RL's paths start at the folder that it is run in, which is usually above the recipe."""
        found = (folder / path for folder in (*self.file.resolve().parents, Path.cwd()))
        return next((each for each in found if each.exists()), None)
