"""A recipe as Prefect's run form shows it and as its server checks it: a JSON schema, and values that suit it.

Two limits of that form shape the schema. It can't fold a section, but it keeps the values that it doesn't draw, so it
is given the usual settings alone. Its number box drops the `e` of 5e-4, so numbers get text boxes.
"""

import copy
from collections.abc import Iterator
from typing import Any

from stepwell.configs import schema
from stepwell.configs.layers import algorithm_in
from stepwell.configs.recipe import Recipe

_USUAL = {
    "grpo": ("max_num_steps", "num_prompts_per_step", "num_generations_per_prompt", "seed"),
    "sft": ("max_num_steps", "batch_size", "seed"),
    "dpo": ("max_num_steps", "batch_size", "reference_policy_kl_penalty", "seed"),
}

Schema = dict[str, Any]

_ALSO_AS_TEXT = ("RewardConfig", "agent_command", "command")
_DIGITS = r"\d+(_\d+)*"
_NUMBER = rf"({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?\d+)?"
_WHOLE_NUMBER = rf"{_DIGITS}(\.0*)?([eE]\+?\d+)?|\d\.\d+[eE]\+?\d+"
_NOT_ZERO = r"(?=[^eE]*[1-9])"


def form_keys(settings: dict[str, Any]) -> list[str]:
    """The usual settings of the algorithm that `settings` have."""
    section = algorithm_in(settings)
    keys = ["policy.model_name", "policy.optimizer.lr", *(f"{section}.{name}" for name in _USUAL[section])]
    if isinstance(distillation := settings.get("distillation"), dict):
        # Where each dataset has its own teacher, an empty box would stand for the null.
        keys += [*["distillation.teacher"] * bool(distillation.get("teacher")), "distillation.weight"]
    return keys


def with_form(parameters: Schema, settings: dict[str, Any]) -> Schema:
    """A flow's parameter schema, with the form in place of its recipe. `settings` are those of the deployment."""
    if "config" not in parameters["properties"]:
        return parameters
    keys = form_keys(settings)
    lines = _pattern_rule(r"^([ \t\r]*([^\s=]+[ \t]*=[^\n]*)?(\n|$))*$", "One key=value on each line")
    forms: dict[str, Schema] = {
        # The form offers these two as tabs. The second admits any map, so that only the definition refuses anything.
        "config": {
            "$ref": "#/definitions/Recipe",
            "anyOf": [_usual_settings(keys), {"title": "Recipe file as JSON", "type": "object", "default": settings}],
        },
        "overrides": {"type": "string", "allOf": [lines]},
        "run_dir": {"type": "string"},
    }
    properties = {
        name: {"title": name, "description": given["description"], "position": position} | each
        for position, (name, each) in enumerate(forms.items())
        if (given := parameters["properties"].get(name))
    }
    recipe = Recipe.model_json_schema()
    rules = _validation_rules(recipe, recipe["$defs"], in_list=False)
    for name in ("grpo", "loss_fn"):  # null makes way for another algorithm
        rules["properties"][name]["type"].append("null")
    # Under `allOf`, because the UI drops the keywords that it doesn't know from everywhere else before it validates.
    definitions = {"Recipe": {"allOf": [rules, *_errors_near_submit(rules, keys)]}}
    return parameters | {"properties": properties, "definitions": definitions}


def settings_in(parameters: Schema) -> dict[str, Any]:
    """The `settings` that `with_form` was given. Empty for any other schema."""
    tabs = parameters.get("properties", {}).get("config", {}).get("anyOf", [{}])
    return dict(tabs[-1].get("default") or {})


def as_shown(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings for the form: its numbers as text, or their boxes look empty, and no `schedule`, which no run sets."""
    shown = copy.deepcopy({key: value for key, value in settings.items() if key != "schedule"})
    for key in form_keys(settings):
        *sections, name = key.split(".")
        section: Any = shown
        for each in sections:
            section = section.get(each) if isinstance(section, dict) else None
        if isinstance(section, dict) and type(section.get(name)) in (int, float):
            section[name] = str(section[name])
    return shown


def is_whole(settings: dict[str, Any], recipe: dict[str, Any]) -> bool:
    """Whether `settings` have every key that `recipe` has, besides those of another algorithm.

    What lies inside a free map, such as `extra`, is a value.
    """
    keys = [key.split(".") for key, _ in schema.fields() if not key.startswith("schedule")]
    if (own := algorithm_in(settings)) in settings and own != algorithm_in(recipe):
        keys = [key for key in keys if key[0] not in schema.ALGORITHM_OF]
    return all(_has(settings, key) for key in keys if _has(recipe, key))


def _has(settings: Any, key: list[str]) -> bool:
    return not key or (isinstance(settings, dict) and key[0] in settings and _has(settings[key[0]], key[1:]))


def _usual_settings(keys: list[str]) -> Schema:
    form: Schema = {"title": "Usual settings", "type": "object", "properties": {}}
    fields = dict(schema.fields())
    for key in keys:
        node = form
        for name in key.split("."):
            node["type"] = "object"
            siblings = node.setdefault("properties", {})
            node = siblings.setdefault(name, {"title": name, "position": len(siblings)})
        node |= {"type": "string", "description": fields[key].description}
    return form


def _validation_rules(node: Schema, definitions: Schema, *, in_list: bool) -> Schema:
    """What `node` demands, except that a number may be text, and that only a list's items need their required keys."""
    if "$ref" in node:
        return _validation_rules(definitions[node["$ref"].rpartition("/")[2]], definitions, in_list=in_list)
    if "anyOf" in node:  # X or null. As one schema, its errors say what is wrong with X.
        rules = _validation_rules(node["anyOf"][0], definitions, in_list=in_list)
        rules["type"] = [*rules["type"], "null"]
        return rules | ({"enum": [*rules["enum"], None]} if "enum" in rules else {})
    left_out = ("$defs", "title", "description", "default", *(() if in_list else ("required",)))
    rules = {key: value for key, value in node.items() if key not in left_out}
    for key in {"items", "additionalProperties"} & rules.keys():
        if isinstance(rules[key], dict):
            rules[key] = _validation_rules(rules[key], definitions, in_list=True)
    if "prefixItems" in rules:
        rules["prefixItems"] = [_validation_rules(item, definitions, in_list=True) for item in rules["prefixItems"]]
    if "properties" in rules:
        members = rules["properties"].items()
        rules["properties"] = {name: _validation_rules(each, definitions, in_list=in_list) for name, each in members}
    if kind := rules.get("type"):
        is_number = kind in ("integer", "number")
        rules["type"] = [kind, "string"] if is_number or node.get("title") in _ALSO_AS_TEXT else [kind]
        rules |= _number_as_text(node) if is_number else {}
    return rules


def _number_as_text(node: Schema) -> Schema:
    """A pattern can check the sign and rule out 0. Any other bound on text is checked when the run starts."""
    is_whole, lowest = node["type"] == "integer", node.get("minimum", node.get("exclusiveMinimum"))
    if lowest is None or lowest < 0:
        start, bound = "[-+]?", ""
    elif lowest == 0 and "minimum" in node:
        start, bound = r"\+?", " of at least 0"
    else:
        start, bound = rf"\+?{_NOT_ZERO}", f" {'of at least' if 'minimum' in node else 'above'} {lowest:g}"
    pattern = rf"^\s*{start}({_WHOLE_NUMBER if is_whole else _NUMBER})\s*$"
    return _pattern_rule(pattern, f"A {'whole ' if is_whole else ''}number{bound}")


def _errors_near_submit(rules: Schema, keys: list[str]) -> Iterator[Schema]:
    """Repeats each usual number's error as one of the whole recipe, which the form shows below its last setting."""
    for key in keys:
        rule = rules
        for name in key.split("."):
            rule = rule["properties"][name]
        if condition := rule.get("if"):
            for name in reversed(key.split(".")):
                condition = {"properties": {name: condition}}
            yield {"if": condition, "else": {"const": f"{rule['else']['const']} as {key}"}}


def _pattern_rule(pattern: str, in_words: str) -> Schema:
    """Uses `const` for the message, "... was expected": a failed `pattern` would show its regular expression."""
    return {"if": {"pattern": pattern}, "else": {"const": in_words}}
