from stepwell.configs.loader import load_recipe, override_recipe
from stepwell.workers.memory.predict import choose, predict
from stepwell.workers.memory.reader import read_shape
from tests.workers.memory.models import write_config

GIB = 2**30


def test_it_chooses_and_advises(tmp_path):
    recipe = load_recipe("gsm8k-1gpu", ["policy.model_name=Qwen/Qwen3-8B"])
    shape = read_shape(write_config(tmp_path, recipe.policy.model_name), recipe.policy)
    plan = predict(recipe, shape, 8, 80 * GIB)
    assert plan.clearly_too_large and not plan.fits
    assert choose(recipe, shape, 8, 80 * GIB).policy.activation_checkpointing
    assert plan.advice == ["policy.parallel.data=8"]
    assert predict(override_recipe(recipe, plan.advice), shape, 8, 80 * GIB).fits
