"""The run form's schema, as Prefect's server applies it."""

import pytest
from prefect.utilities.schema_tools import ValidationError, is_valid_schema, validate

from stepwell.configs import form
from stepwell.configs.loader import load_recipe, merge, recipe_from
from stepwell.configs.recipe import flatten
from stepwell.flows.train import train

RECIPE = load_recipe("quickstart")
SCHEMA = form.with_form(train.parameters.model_dump_for_openapi(), form.as_shown(RECIPE.public()))


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize("name", ["quickstart", "gsm8k-async", "math-8gpu", "megatron-30b-a3b"])
def test_a_whole_recipe_is_accepted_as_it_is_stored_and_as_it_is_shown(name):
    is_valid_schema(SCHEMA)
    recipe = load_recipe(name)
    for settings in (recipe.public(), form.as_shown(recipe.public())):
        validate({"config": settings, "run_dir": None}, SCHEMA, raise_on_error=True)
        assert recipe_from(settings) == recipe


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        *(("policy.optimizer.lr", typed, 0.0005) for typed in ("5e-4", "5E-4", "0.0005", ".0005", " 5e-4 ", 5e-4)),
        *(("grpo.max_num_steps", typed, 1000) for typed in ("1_000", "1000", "1e3", "1.0e3", "1000.0", 1000)),
        ("policy.optimizer.lr", "0", 0),
        ("grpo.seed", "-12345678901234567890", -12345678901234567890),
        ("policy.generation.top_k", "5_0", 50),
        ("policy.max_grad_norm", None, None),
    ],
)
def test_a_number_is_accepted_as_people_type_it(key, typed, meant):
    validate({"config": nested(key, typed)}, SCHEMA, raise_on_error=True)
    assert flatten(recipe_from(merge(RECIPE.public(), nested(key, typed))).public())[key] == meant


@pytest.mark.parametrize(
    ("parameters", "error"),
    [
        ({"config": nested("policy.optimizer.lr", "5e-")}, "A number of at least 0 as policy.optimizer.lr"),
        ({"config": nested("policy.optimizer.lr", "-1e-5")}, "A number of at least 0 as policy.optimizer.lr"),
        ({"config": nested("policy.optimizer.lr", "0,0005")}, "A number of at least 0 as policy.optimizer.lr"),
        ({"config": nested("grpo.max_num_steps", "0")}, "A whole number of at least 1 as grpo.max_num_steps"),
        ({"config": nested("grpo.max_num_steps", "2.5")}, "A whole number of at least 1 as grpo.max_num_steps"),
        ({"config": nested("grpo.max_num_steps", 0)}, "max_num_steps.*0 is less than the minimum of 1"),
        ({"config": nested("policy.generation.top_k", 0)}, "top_k.*0 is less than the minimum of 1"),
        ({"config": nested("policy.generation.temperature", "0e3")}, "temperature.*A number above 0"),
        ({"config": nested("grpo.max_steps", 3)}, "'max_steps' was unexpected"),
        ({"config": nested("policy.backend", "jax")}, "'jax' is not one of"),
        ({"config": nested("env.rewards", [{"weight": 1}])}, "'function' is a required property"),
        ({"config": {}, "overrides": "grpo.seed=1\ngrpo.max_num_steps: 2"}, "One key=value on each line"),
    ],
)
def test_a_wrong_value_is_refused_in_words(parameters, error):
    with pytest.raises(ValidationError, match=error):
        validate(parameters, SCHEMA, raise_on_error=True)


@pytest.mark.parametrize(
    "env",
    [
        {"agent_command": "python agent.py"},
        {"mcp_servers": {"a": {"command": ["x", "1"], "env": {"A": "1"}}, "b": {"url": "http://127.0.0.1/mcp"}}},
    ],
)
def test_commands_and_servers_are_accepted_as_typed_and_as_shown(env):
    typed = {"env": env, "grpo": {"max_rollout_turns": 2}}
    recipe = recipe_from(merge(RECIPE.public(), typed))
    for settings in (typed, form.as_shown(recipe.public())):
        validate({"config": settings}, SCHEMA, raise_on_error=True)
    assert recipe_from(form.as_shown(recipe.public())) == recipe
