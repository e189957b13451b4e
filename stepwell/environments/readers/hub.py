"""Reads one split of a hub dataset through `datasets`, which is slow to import.

`load_dataset` fetches every split, whichever is asked for, and offline it serves any cached revision. So each split of
each revision is prepared by itself, in a cache folder of its own.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stepwell.configs.secrets import redact
from stepwell.configs.yaml_values import first_line
from stepwell.environments.readers import Records
from stepwell.environments.readers.arrow import read_arrow_shards
from stepwell.environments.readers.splits import choose_split, needs_config
from stepwell.errors import BadInput

_SOURCE = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^:]*))?(?::([^:]+))?")
_REVISION = re.compile(r"@([^:@]+)")


@dataclass(frozen=True)
class HubDataset:
    name: str
    revision: str | None
    config: str | None
    split: str | None
    key: str
    """The recipe key that names the dataset, for error messages."""

    @classmethod
    def parse(cls, source: str, key: str) -> "HubDataset | None":
        revision = _REVISION.search(source)
        match = _SOURCE.fullmatch(_REVISION.sub("", source, count=1))
        return cls(match[1], revision[1] if revision else None, match[2] or None, match[3], key) if match else None

    @property
    def without_split(self) -> str:
        return f"{self._repository}:{self.config or ''}"

    def splits(self) -> list[str]:
        """Lists the splits without fetching rows. Each gets its cache folder here, so that all are known offline."""
        known = sorted(folder.name for folder in self._cache.glob("*"))
        with self._as_bad_input():
            try:
                builder = self._builder(None)
            except Exception:
                if known:
                    return known
                raise
            names = list(map(str, builder.config.data_files or ()))
            for name in names:
                (self._cache / name).mkdir(parents=True, exist_ok=True)
            return names or known or list(builder.info.splits)

    def read(self, use: str) -> Records:
        """The split that the source names, or else the usual one for that use."""
        split = choose_split(self.splits(), self.split, use, self.without_split, self.key)
        with self._as_bad_input():
            try:
                builder = self._builder(self._cache / split)
            except Exception:
                # Offline, a copy that `load_dataset` made will do. It has no `data_files`.
                if (builder := self._builder(None)).config.data_files:
                    raise
            if files := builder.config.data_files:
                builder.config.data_files = type(files)({split: files[split]})
                builder.info.splits = builder.info.size_in_bytes = None  # they describe all splits
            builder.download_and_prepare()
            return read_arrow_shards(
                [Path(each["filename"]) for each in builder.as_dataset(split).cache_files], self.name
            )

    @property
    def _repository(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def _cache(self) -> Path:
        import datasets

        return Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "stepwell" / quote(self.without_split, safe="")

    def _builder(self, cache: Path | None) -> Any:
        import datasets

        datasets.disable_progress_bars()
        folder = str(cache) if cache else None
        builder = datasets.load_dataset_builder(self.name, self.config, revision=self.revision, cache_dir=folder)
        if not (cache or builder.config.data_files) and self.revision not in (None, "main", builder.hash):
            raise ConnectionError(f"it does not answer, and revision {self.revision} is not in the cache.")
        return builder

    @contextmanager
    def _as_bad_input(self) -> Iterator[None]:
        import datasets

        try:
            yield
        except Exception as error:  # the hub client raises many unrelated types
            cause = redact(first_line(error))
            problem = f"{cause}\nCheck the name and the network"
            with suppress(Exception):
                if re.match(r"Config name is missing|BuilderConfig .* not found", cause):
                    configs = datasets.get_dataset_config_names(self.name, revision=self.revision)
                    problem = f"it {needs_config(configs, self.config, self._repository, self.key)}"
            raise BadInput(
                f"{self.key}: can't load {self._repository} from the Hugging Face hub: {problem}, "
                f"or use a local copy: {self.key}=FILE.jsonl"
            ) from None
