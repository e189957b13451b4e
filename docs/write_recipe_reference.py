"""Writes recipe-reference.md from the recipe's models: `python docs/write_recipe_reference.py`."""

import json
import re
from pathlib import Path
from typing import get_origin

from stepwell.configs import schema
from stepwell.configs.resuming import OPERATIONAL

PAGE = Path(__file__).with_name("recipe-reference.md")
INTRODUCTION = """# Recipe reference

Every setting, from the models in `stepwell/configs`; `docs/write_recipe_reference.py` writes this page.
[Recipes](recipes.md) explains the file format. Settings marked * may change on resume. Some null defaults are
[chosen for the hardware](defaults.md)."""


def render() -> str:
    sections: dict[str, list[str]] = {"Top level": []}
    for key, field in schema.fields():
        head, dot, _ = key.partition(".")
        if schema.section_of(field) and get_origin(field.annotation) is None:
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
        path = re.sub(r"(rewards|mixture)\.", r"\1[].", key)
        name = f"`{path}`{' *' if key.startswith(OPERATIONAL) else ''}"
        sections.setdefault(f"`{head}`" if dot else "Top level", []).append(
            f"| {name} | {default} | {field.description} |"
        )
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    tables = (f"## {title}\n\n{header}" + "\n".join(rows) for title, rows in sections.items())
    return "\n\n".join([INTRODUCTION, *tables]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
