"""`convert`: writes a stepwell recipe for a NeMo RL one, with a report of what has no equivalent."""

import re
import shlex
from argparse import Namespace

import yaml

from stepwell.cli.text import printable
from stepwell.configs.nemo.draft import Note
from stepwell.configs.nemo.translate import translate
from stepwell.configs.paths import user_path
from stepwell.errors import BadInput

_HEADINGS = {True: "No equivalent, and training changes", False: "No equivalent, and training stays the same"}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Keeps `${` literal, and quotes what starts like a number: our loader reads more as numbers than PyYAML."""
        escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
        return self.represent_scalar("tag:yaml.org,2002:str", escaped, '"' if re.match(r"[\d+.-]", text) else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def convert(args: Namespace) -> None:
    source, output = user_path(args.source), user_path(args.output)
    if output.exists():
        raise BadInput(f"{output} already exists. Name another file with -o.")
    settings, notes = translate(source)
    report = _report(notes)
    comments = "".join(f"# {line}".rstrip() + "\n" for line in [f"Translated from {source.name!r}.", *report])
    text = yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("x", encoding="utf-8") as file:
        file.write(f"{text}\n{comments}")
    print("\n".join([f"Wrote {output}.", *report, "", f"Next: stepwell check {shlex.quote(str(output))}"]))


def _report(notes: list[Note]) -> list[str]:
    lines = []
    for changes_training in (False, True):  # what matters comes last, where a terminal still shows it
        if texts := [f"  {printable(note.text)}" for note in notes if note.changes_training == changes_training]:
            lines += ["", f"{_HEADINGS[changes_training]}:", *texts]
    return lines
