"""Gets a model from the Hugging Face hub, a mirror or the cache, wherever transformers could. Imports no torch.

`snapshot_download` asks more than transformers does: an API that agrees with the files, and offline, every listed
file. So files are fetched one by one, from the commit that `config.json` came from, and a listing only adds names.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf  # which imports its functions on first use
from huggingface_hub import constants, errors

from stepwell.configs.secrets import redact
from stepwell.errors import BadInput
from stepwell.workers.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    PROCESSOR_FILES,
    SMALL_FILES,
    TEMPLATES,
    missing_file,
    weight_names,
)

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model", *_SENTENCEPIECE)
_SETTINGS = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# A mirror may list nothing, or the files of another commit, so these are always asked for.
_USUAL_FILES = (
    *_VOCABULARIES,
    *_SETTINGS,
    *PROCESSOR_FILES,
    "merges.txt",
    "chat_template.jinja",
    f"{TEMPLATES}/tool_use.jinja",
)
_PARALLEL_DOWNLOADS = 8


class _NotSupplied(Exception):
    pass


def fetch_snapshot(name: str, revision: str | None, pinned: str | None = None) -> Path:
    """The model's folder in the cache, which is named after its commit. That is the `pinned` one, if given."""
    try:
        if pinned and (cached := _cached(name, pinned)) and cached.name == pinned and is_complete(cached):
            return cached
        revisions = [*filter(None, [pinned]), revision or "main"]
        folder = _folder_of_config(name, revisions)
        if pinned and folder.name != pinned:
            raise _NotSupplied(f"it offers only commit {folder.name}.")
        _Snapshot(name, list(dict.fromkeys([folder.name, revisions[-1]])), folder).download()
        return folder
    except BadInput:
        raise
    except Exception as error:  # the hub client raises many unrelated types
        if pinned:
            raise BadInput(
                f"policy.model_name: the run began with commit {pinned} of {name}, which is not whole in the cache, "
                f"and the Hugging Face hub didn't supply it: {_cause(error)}\n"
                "Set HF_HOME to a cache that holds that commit, or HF_ENDPOINT to a hub that does."
            ) from None
        raise _not_supplied(name, revision, error) from None


def fetch_config(name: str, revision: str | None) -> Path:
    """A folder in the cache with the model's config, or the adapter's. Nothing else is fetched."""
    try:
        return _folder_of_config(name, [revision or "main"])
    except Exception as error:  # the hub client raises many unrelated types
        raise _not_supplied(name, revision, error) from None


def _not_supplied(name: str, revision: str | None, error: Exception) -> BadInput:
    return BadInput(
        f"policy.model_name: {name!r} is not a folder, and the Hugging Face hub didn't supply it: {_cause(error)}\n"
        f"Check the name{', policy.revision' * bool(revision)} and the network; a gated model needs HF_TOKEN."
    )


def is_complete(folder: Path) -> bool:
    """Whether the model can load. We fetch weights last, but another program may have left out the tokenizer."""
    settings = folder / "tokenizer_config.json"
    is_bytewise = settings.is_file() and b'"ByT5Tokenizer"' in settings.read_bytes()  # and has no vocabulary
    return not missing_file(folder) and (is_bytewise or any((folder / name).is_file() for name in _VOCABULARIES))


def _folder_of_config(name: str, revisions: Sequence[str]) -> Path:
    try:
        try:
            config = _download(name, revisions, CONFIG)
        except errors.LocalEntryNotFoundError as error:
            if not _is_refusal(error) or not (config := _download(name, revisions, ADAPTER_CONFIG)):
                raise
        if config := config or _download(name, revisions, ADAPTER_CONFIG):
            return config.parent
        raise _NotSupplied(f"it has no {CONFIG} at {revisions[0]}.")
    except Exception:
        if cached := _cached(name, revisions[0]) or _cached(name, revisions[0], ADAPTER_CONFIG):
            return cached
        raise


def _cached(name: str, revision: str, file: str = CONFIG) -> Path | None:
    """The cached snapshot's folder. If a mirror's API named another commit, the cache redirects to the files' own."""
    with suppress(errors.RevisionResolutionError):
        commit = hf.resolve_revision(name, revision=revision, local_files_only=True).resolved
        # A mirror that has moved on leaves such a redirect from a commit whose own files are still there.
        with suppress(errors.LocalEntryNotFoundError):
            return Path(hf.hf_hub_download(name, file, revision=commit, local_files_only=True)).parent
        if isinstance(config := hf.try_to_load_from_cache(name, file, revision=commit), str):
            return Path(config).parent
    return None


def _download(name: str, revisions: Sequence[str], file: str) -> Path | None:
    """Gets `file` from the first of `revisions` that has it, or None. Some mirrors know only branches."""
    for revision in revisions:
        try:
            return Path(hf.hf_hub_download(name, file, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            if revision == revisions[-1]:
                raise
        except errors.LocalEntryNotFoundError as error:
            if not _is_refusal(error) or (file, revision) == (CONFIG, revisions[-1]):
                raise
    return None


def _is_refusal(error: errors.LocalEntryNotFoundError) -> bool:
    """For a file that they lack, mirrors send a bare status, which the client takes for a broken connection."""
    answer = error.__cause__
    return isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code in (403, 404)


@dataclass(frozen=True)
class _Snapshot:
    name: str
    revisions: Sequence[str]
    """The commit, and the branch or tag that led to it."""
    folder: Path

    def download(self) -> None:
        if any((self.folder / name).is_file() for name in ADAPTER_WEIGHTS):
            return
        listed = self._listed()
        if is_complete(self.folder):  # then it is used even if the hub fails, or the cache is read-only
            with suppress(Exception):
                self._fetch_all([name for name in listed if name in _USUAL_FILES or name.startswith(f"{TEMPLATES}/")])
            return
        self._fetch_all(list(dict.fromkeys([*_USUAL_FILES, *listed])))
        self._fetch_all(weight_names(self.folder, self._fetch))
        if (missing := missing_file(self.folder)) and not (
            self._fetch(ADAPTER_CONFIG) and any(map(self._fetch, ADAPTER_WEIGHTS))
        ):
            raise _NotSupplied(f"it has no {missing}.")

    def _listed(self) -> list[str]:
        """The small files, if the hub will say which there are."""
        for revision in self.revisions:
            with suppress(Exception):
                # Listing has no timeout, and would wait for ever where a firewall drops packets.
                url = hf.hf_hub_url(self.name, CONFIG, revision=revision)
                hf.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                paths = [entry.path for entry in hf.list_repo_tree(self.name, revision=revision)]
                if TEMPLATES in paths:
                    paths += [entry.path for entry in hf.list_repo_tree(self.name, TEMPLATES, revision=revision)]
                return [path for path in paths if path.endswith(SMALL_FILES) and not path.endswith(".index.json")]
        return []

    def _fetch_all(self, files: Sequence[str]) -> None:
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            list(pool.map(self._fetch, files))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for gigabytes

    def _fetch(self, file: str) -> bool:
        """Whether the model has that file."""
        found = _download(self.name, self.revisions, file)
        if found and found != self.folder / file:
            raise _NotSupplied(f"its {file} is of another commit than its {CONFIG}. It may be changing: try again.")
        return bool(found)


def _cause(error: Exception) -> str:
    """The client's own text is the same for every failed request, and its first line is often only a status."""
    root = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    lines = [line for line in str(root or error).splitlines() if line]
    return str(redact(" ".join(lines[: 2 if lines and "Client Error." in lines[0] else 1])))
