"""`eval`: measures a model's accuracy and pass@k on a recipe's validation rows."""

from argparse import Namespace
from pathlib import Path

from stepwell.cli.text import table
from stepwell.cli.watch import watching
from stepwell.configs.loader import load_recipe, override_recipe
from stepwell.errors import BadInput
from stepwell.flows.inputs import stage_inputs
from stepwell.flows.run_queue import ahead_of_queue
from stepwell.flows.services.prefect_server import prefect_api
from stepwell.records.exports import damaged_export
from stepwell.records.journal import Journal


def evaluate(args: Namespace) -> None:
    model, journal = args.model, Journal(Path(args.model).absolute())
    if journal.is_a_run():
        end = journal.ending()
        if not journal.model.is_dir() or not end or end.state != "completed":  # an extended run keeps its old one
            raise BadInput(
                f"{model} has no final model yet. Make one with `stepwell export {journal.quoted} --step N`."
            )
        if file := damaged_export(journal, with_adapter=False):
            raise BadInput(f"{file} is missing or damaged. `stepwell resume {journal.quoted}` rebuilds it.")
        model = journal.model
    overrides = [f"policy.model_name={model}", "policy.revision=null", *args.overrides]
    overrides += [] if args.k is None else [f"grpo.val_num_generations_per_prompt={args.k}"]
    recipe = load_recipe(args.recipe, overrides).without_trainer()
    with watching(on_stderr=args.json) as view:
        if not recipe.data.has_validation and recipe.data.train:
            view.warn("the recipe has no data.validation, so the rows come from data.train.")
            recipe = override_recipe(recipe, ["data.validation=${data.train}"])
        with stage_inputs(recipe, view) as staged, ahead_of_queue(), prefect_api() as api:
            from stepwell.flows import evaluate as flows  # imports Prefect, while its server starts
            from stepwell.flows.in_process import run_in_process

            name, parameters = f"eval-{recipe.name}", {"config": recipe.public()}
            result = run_in_process(
                api, flows.evaluate, name, parameters, lambda: flows.evaluate_in_flow(staged, view), view
            )
    if args.json:
        print(result.model_dump_json())
        return
    replies = "one greedy reply" if result.k == 1 else f"{result.k} sampled replies"
    unscorable = f", {result.unscorable} unscorable replies left out" if result.unscorable else ""
    print(f"\n{result.model}: {result.prompts} prompts, {replies} each{unscorable}")
    rows = [[name, f"{value:.3f}", f"{low:.3f} to {high:.3f}"] for name, value, low, high in result.rows()]
    print(table(["", "value", "95% confidence interval"], rows))
