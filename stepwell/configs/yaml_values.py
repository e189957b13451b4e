"""Turns a recipe's YAML into values as they were meant, within limits on what it may expand to."""

import io
import re
from pathlib import Path
from typing import Any

import yaml

from stepwell.configs import schema
from stepwell.configs.encodings import read_lines
from stepwell.errors import BadInput

MAX_VALUES = 20_000
MAX_CHARACTERS = 4 * 2**20
MAX_DEPTH = 50

Key = tuple[str, ...]

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
TOO_MUCH = f"expands past the limit of {MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB of text"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
# YAML 1.1 reads 1e-6 as text, 010 as 8 and 1:30 as 90.
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_OTHER_BASE = re.compile(r"[-+]?0[\d_]+|.*:.*")
_HINTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^ *\xa0|:\xa0": "Replace the no-break spaces with ordinary ones.",
    r"^```": "Remove the ``` lines.",
}


def read_yaml(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise BadInput(f"{file}: can't be read: {error.strerror}") from None
    if len(raw) > MAX_CHARACTERS:
        raise BadInput(f"{file}: is larger than the limit of {MAX_CHARACTERS >> 20} MiB for a recipe.")
    lines = list(read_lines(io.BytesIO(raw), str(file)))
    try:
        return parse_yaml("".join(lines))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        near = "".join(lines[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
        hint = next((f". {text}" for pattern, text in _HINTS.items() if re.search(pattern, near, re.MULTILINE)), "")
        raise BadInput(f"{file}{line}: is not valid YAML: {first_line(error)}{hint}") from None


def parse_yaml(text: str, key: Key = ()) -> Any:
    """`key` is where in a recipe the text stands. Raises `yaml.YAMLError`."""
    _check_aliases(text)
    documents = [node for node in yaml.compose_all(text, LOADER) if node.tag != f"{_TAG}null"]
    if len(documents) > 1:
        raise _yaml_error("a second document starts here, and a recipe is one", documents[1])
    return _construct(documents[0], key) if documents else None


def first_line(error: BaseException) -> str:
    return str(getattr(error, "problem", None) or error).strip().partition("\n")[0]


def _yaml_error(text: str, place: yaml.Node | yaml.Event) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=place.start_mark)  # type: ignore[arg-type]


def _check_aliases(text: str) -> None:
    """Checks the limits on the parser's events, before anything is built: libyaml's builder overflows the C stack."""
    values = characters = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    unclosed: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, LOADER):
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise _yaml_error(f"*{event.anchor} has no complete &{event.anchor} above it", event)
            values, characters = values + sizes[event.anchor][0], characters + sizes[event.anchor][1]
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1, len(event.value)
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unclosed.pop()
            sizes[anchor] = values - values_before, characters - characters_before
        if len(unclosed) > MAX_DEPTH:
            raise _yaml_error(f"it {TOO_DEEP}", event)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise _yaml_error(f"it {TOO_MUCH}", event)


def _construct(node: yaml.Node, key: Key) -> Any:
    if len(key) > MAX_DEPTH:
        raise _yaml_error(f"it {TOO_DEEP}", node)
    if isinstance(node, yaml.SequenceNode):
        return [_construct(item, (*key, str(index))) for index, item in enumerate(node.value)]
    if isinstance(node, yaml.MappingNode):
        return _construct_map(node, key)
    kind = node.tag.removeprefix(_TAG)
    if kind == "null" and not node.value and key in (("grpo",), *((name,) for name in schema.OPTIONAL_SECTIONS)):
        return {}  # a bare `sft:` names the section, and `sft: null` drops it
    if kind != "null" and (schema.takes_text(key) or kind in ("timestamp", "value")):
        return node.value
    if kind == "str" and not getattr(node, "style", None) and _EXPONENT.fullmatch(node.value):
        return float(node.value)
    if kind in ("int", "float") and _OTHER_BASE.fullmatch(node.value):
        return node.value
    try:
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, LookupError):
        raise _yaml_error(f"{node.value!r:.40} is no {kind}", node) from None


def _construct_map(node: yaml.MappingNode, key: Key) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for name, item in node.value:
        if not isinstance(name, yaml.ScalarNode):
            raise _yaml_error("a key should be plain text. Quote a value that starts with a brace", name)
        if name.tag == f"{_TAG}merge":
            for base in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                if not isinstance(base, yaml.MappingNode):
                    raise _yaml_error("<< takes a map or a list of maps", name)
                merged = _construct_map(base, key) | merged
        elif name.value in own:
            raise _yaml_error(f"found duplicate key {name.value}", name)
        else:
            own[name.value] = _construct(item, (*key, name.value))
    return merged | own
