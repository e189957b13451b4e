"""Uses all of release 0.1.0's Python interface, as its docs describe it. Add to this program, but change nothing.

python main.py MODEL, in an empty folder
"""

import math
import sys
from pathlib import Path

from prefect import Flow, flow

import stepwell

HERE = Path(__file__).parent
MODEL = sys.argv[1]


def refusal(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except stepwell.StepwellError as error:
        assert isinstance(error, kind), error
        return str(error)
    raise AssertionError(f"{function} raised nothing")


def load():
    assert stepwell.load_recipe("quickstart").name == "quickstart"
    assert "grpo.sed" in refusal(stepwell.BadInput, stepwell.load_recipe, "quickstart", ["grpo.sed=1"])
    recipe = stepwell.load_recipe(HERE / "recipe.yaml", [f"policy.model_name={MODEL}", "grpo.seed=1"])
    assert isinstance(recipe, stepwell.Recipe)
    assert (recipe.name, recipe.grpo.seed, recipe.schedule.cron) == ("recipe", 1, None)
    assert stepwell.Recipe(**recipe.public()) == recipe
    return recipe


def train_alone_and_as_a_subflow(recipe):
    result = stepwell.train(recipe, run_dir="alone")
    assert isinstance(stepwell.train, Flow) and isinstance(result, stepwell.RunResult)
    assert (result.run_dir, result.step, result.model_dir) == (Path("alone").resolve(), 2, result.run_dir / "model")
    assert result.metrics["train/grad_norm"] > 0 and 0 <= result.metrics["validation/accuracy"] <= 1
    assert (result.model_dir / "config.json").is_file()
    assert stepwell.train(config=recipe.public(), run_dir=Path("alone")) == result

    other = stepwell.load_recipe(HERE / "recipe.yaml", [f"policy.model_name={MODEL}"])
    assert "grpo.seed" in refusal(stepwell.BadInput, stepwell.train, other, "alone")

    @flow
    def mine():
        return stepwell.train(recipe, "inside")

    assert mine().fingerprint == result.fingerprint


def drive_two_ranks():
    settings = {"model_name": MODEL, "parallel": {"data": 2}, "optimizer": {"lr": 1e-3}}
    settings["worker_extension_cls"] = f"{HERE / 'worker.py'}:Worker"
    samples = [
        stepwell.Sample(0, [5, 6], [7, 8], advantage=1.0),
        stepwell.Sample(group=0, prompt_ids=[5, 6], reply_ids=[9], advantage=-1.0),
    ]
    with stepwell.Policy({"policy": settings}) as policy:
        assert policy.call("whoami", "a", suffix="b") == [f"a {rank} of 2 b" for rank in (0, 1)]
        assert policy.call_each("whoami", [{"prefix": "x"}, {"prefix": "y"}]) == ["x 0 of 2 ", "y 1 of 2 "]
        assert policy.call("holdings") == [(MODEL, "DTensor", "AdamW")] * 2
        assert "ZeroDivisionError" in refusal(stepwell.RunFailed, policy.call, "divide", 0)
        before = policy.logprobs(samples)
        assert [len(each) for each in before] == [2, 1]
        assert policy.update(samples)["grad_norm"] > 0
        after = policy.logprobs(samples)
        assert sum(after[0]) - sum(after[1]) > sum(before[0]) - sum(before[1])
        policy.export("updated")
    assert Path("updated/model.safetensors").is_file()


def drive_adapters_with_a_kl_term():
    overrides = [f"policy.model_name={MODEL}", "policy.lora.enabled=true", "loss_fn.reference_policy_kl_penalty=0.1"]
    policy = stepwell.Policy(stepwell.load_recipe(HERE / "recipe.yaml", overrides))
    (own,) = policy.logprobs([stepwell.Sample(0, [5], [6, 7, 8])])
    sample = stepwell.Sample(
        group=0,
        prompt_ids=[5],
        reply_ids=[6, 7, 8],
        sampler_logprobs=own,
        advantage=1.0,
        reference_logprobs=[each - 1 for each in own],
        is_generated=[True, False, True],
    )
    assert math.isclose(policy.update([sample])["kl_penalty"], math.exp(-1), rel_tol=1e-3)
    assert policy.call("last_reply_lengths") == [[2]]
    policy.export(Path("adapter"), adapter=True)
    policy.close()
    assert Path("adapter/adapter_config.json").is_file()


train_alone_and_as_a_subflow(load())
drive_two_ranks()
drive_adapters_with_a_kl_term()
print("All as released.")
