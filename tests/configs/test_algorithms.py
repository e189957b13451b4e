import pytest
from prefect.utilities.schema_tools import validate

from stepwell.configs import form
from stepwell.configs.loader import load_recipe, override_recipe, recipe_from
from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput
from stepwell.flows.parameters import _filled
from stepwell.flows.train import train
from stepwell.records.identity import differences, validation_method
from stepwell.records.schema import Start
from tests.records.test_lag import START

BASE = "policy: {model_name: a/b}\ndata: {train: rows.jsonl, validation: held.jsonl}\n"
KINDS = {"sft": "sft:", "dpo": "dpo:", "distillation": "distillation: {teacher: c/d}"}


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "r.yaml").write_text(text if "defaults" in text else BASE + text)
        return load_recipe(tmp_path / "r.yaml", overrides)

    return load


@pytest.mark.parametrize("text", ["sft:", "sft: {}", "sft:\n  # batch_size: 4", "sft:\ngrpo: null\ndpo: null"])
def test_naming_a_section_picks_its_algorithm(load, text):
    recipe = load(text)
    assert (recipe.kind, recipe.sft.batch_size) == ("sft", 32) and "grpo" not in recipe.public()


@pytest.mark.parametrize(
    ("text", "overrides", "remedy"),
    [
        ("sft:\ngrpo:", [], "Remove one"),
        ("sft: {}\ndpo: {}", [], "Remove one"),
        ("dpo:\ngrpo: {seed: 42}", [], "Remove one"),
        ("sft:\ndistillation: {teacher: c/d}", [], "Remove one"),
        ("defaults: quickstart\nsft:", [], "add `grpo: null`"),
        ("sft:", ["grpo.max_num_steps=3"], r"Did you mean sft.max_num_steps\?.*pass sft=null"),
        ("dpo:", ["loss_fn.reference_policy_kl_penalty=1"], r"Did you mean dpo.reference_policy_kl_penalty\?"),
    ],
)
def test_naming_two_algorithms_is_refused_with_the_remedy(load, text, overrides, remedy):
    with pytest.raises(BadInput, match=f"one algorithm.*{remedy}"):
        load(text, *overrides)


def test_null_drops_an_inherited_algorithm(load):
    inherited = "defaults: [quickstart, dapo]\ndistillation: {teacher: c/d}"
    for overrides in (["grpo=null", "dpo={}"], ["dpo.seed=42", "grpo=null"]):
        assert load(inherited, *overrides).public().keys() & {"grpo", "loss_fn", "distillation", "dpo"} == {"dpo"}
    assert load("defaults: [quickstart, dapo]\ngrpo: null\nsft:").kind == "sft"
    assert load("sft: {seed: 1}", "sft=null", "dpo={}").kind == "dpo"
    assert load("sft: {seed: 1}", "sft=null", "env.rewards=[math]").kind == "grpo"
    assert load(inherited, "distillation=null").kind == "grpo"
    assert load(inherited, "grpo=null") == load(inherited), "with nothing in its place, it stays"


def test_interpolations_see_only_the_chosen_algorithm(load):
    assert load("sft:", "policy.train_global_batch_size=${sft.batch_size}").policy.train_global_batch_size == 32
    assert load(KINDS["distillation"], "extra.w=${distillation.weight}").extra == {"w": 1.0}
    with pytest.raises(BadInput, match=r"extra\.n: .*grpo\.seed"):
        load("sft:", "extra.n=${grpo.seed}")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("dpo.beta", "dpo.reference_policy_kl_penalty"),
        ("max_steps", "dpo.max_num_steps"),
        ("batch_size", "dpo.batch_size"),
        ("dpo.num_prompts_per_step", "dpo.batch_size"),
        ("dpo.learning_rate", "policy.optimizer.lr"),
    ],
)
def test_an_unknown_key_suggests_one_of_the_same_algorithm(load, typed, meant):
    with pytest.raises(BadInput, match=f"Did you mean {meant}\\?"):
        load("dpo:", f"{typed}=1")


@pytest.mark.parametrize("kind", KINDS)
def test_a_recipe_survives_storage_and_the_form(load, kind):
    recipe = load(KINDS[kind])
    shown = form.as_shown(recipe.public())
    assert Recipe.model_validate(recipe.public()) == recipe_from(shown) == override_recipe(recipe, []) == recipe
    schema = form.with_form(train.parameters.model_dump_for_openapi(), shown)
    assert validate({"config": shown}, schema) == []
    usual = schema["properties"]["config"]["anyOf"][0]["properties"]
    assert usual.keys() == {"policy", kind, recipe.algorithm.section}
    assert shown[recipe.algorithm.section]["seed"] == "42"
    assert validate({"config": {recipe.algorithm.section: {"max_num_steps": "0"}}}, schema)


def test_a_run_s_parameters_can_replace_the_deployment_s_algorithm(load):
    deployed, whole = load_recipe("quickstart").public(), load("dpo:")
    assert recipe_from(_filled({"grpo": None, "sft": {}}, deployed)).kind == "sft"
    assert recipe_from(_filled({"grpo": None}, deployed)) == load_recipe("quickstart")
    assert recipe_from(_filled(whole.public(), deployed)) == whole
    with pytest.raises(BadInput, match="one algorithm"):
        recipe_from(_filled({"sft": {}}, deployed))


def ranking(recipe):
    return recipe.checkpointing.metric_name, recipe.checkpointing.higher_is_better


def test_checkpoints_are_ranked_by_a_metric_that_the_run_gives(load):
    assert ranking(load("sft:")) == ranking(load("dpo:")) == ("validation/loss", False)
    assert ranking(load(KINDS["distillation"])) == ("validation/teacher_kl", False)
    assert ranking(load("sft:", "env.rewards=[math]")) == ("validation/accuracy", True)
    assert ranking(Recipe(policy={"model_name": "a/b"}, data={"train": "x"}, sft={})) == ("validation/loss", False)
    assert ranking(override_recipe(load("dpo:"), ["checkpointing.metric_name=train/margin"])) == ("train/margin", True)
    assert ranking(load("sft:", "checkpointing.higher_is_better=true")) == ("validation/loss", True)
    plain = ["distillation=null", "env.rewards=[math]", "checkpointing.metric_name=train/reward"]
    assert ranking(override_recipe(load(KINDS["distillation"]), plain)) == ("train/reward", True)
    for text, metric in (("sft:", "train/margin"), ("dpo:", "validation/accuracy"), ("", "validation/loss")):
        with pytest.raises(BadInput, match="metric_name should be one that this run gives"):
            load(text or "env: {rewards: [math]}", f"checkpointing.metric_name={metric}")


@pytest.mark.parametrize("section", ["sft", "dpo"])
def test_a_resumed_run_may_grow_and_validate_otherwise(load, section):
    def refused(before, after):
        start = Start(**dict(START) | {"recipe": load(f"{section}:", *before).public()})
        return list(differences(start, load(f"{section}:", *after), START.inputs))

    steps = f"{section}.max_num_steps"
    assert not refused([], [f"{steps}=200", f"{section}.val_period=5", f"{section}.max_val_samples=2"])
    assert not refused([f"{steps}=5"], [])
    assert refused([f"{steps}=200"], []) == refused([], [f"{steps}=5"]) == [steps]
    assert refused([], [f"{section}.batch_size=2"]) == [f"{section}.batch_size"]
    assert refused([], [f"{section}=null", "sft={}" if section == "dpo" else "dpo={}"]) == ["the algorithm"]


def test_the_loss_decides_which_validations_can_be_compared(load):
    same = [[], ["dpo.batch_size=2", "dpo.max_num_steps=3"]]
    others = [["dpo.reference_policy_kl_penalty=1"], ["dpo.sft_loss_weight=1"], ["dpo=null", "sft={}"]]
    methods = [validation_method(load("dpo:", *overrides), START.inputs) for overrides in same + others]
    assert methods[0] == methods[1] and len(set(methods)) == 4


def test_dropping_a_stored_run_s_algorithm_is_refused_with_the_way_to_go_on(load):
    with pytest.raises(BadInput, match=r"(?s)runs/a trains with sft.*stepwell train RECIPE policy.model_name=runs/a"):
        override_recipe(load("sft:"), ["sft=null", "env.rewards=[exact_match]"], run="runs/a")
