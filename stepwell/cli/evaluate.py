"""`eval`: measures a model on a recipe's validation rows."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from stepwell.cli.text import printable, table
from stepwell.cli.watch import watching
from stepwell.configs.loader import load_recipe, override_recipe
from stepwell.errors import BadInput
from stepwell.flows.evaluation_inputs import compares_with_start
from stepwell.flows.launch import launch_evaluation
from stepwell.records.journal import Journal
from stepwell.records.lineage import final_model


def evaluate(args: Namespace) -> None:
    journal = Journal(Path(args.model).absolute())
    name = final_model(journal) if journal.is_a_run() else args.model
    names_it = [f"policy.model_name={name}", "policy.revision=null"]
    recipe, model = load_recipe(args.recipe, [*args.overrides, *names_it]), None
    if compares_with_start(recipe):
        recipe, model = load_recipe(args.recipe, args.overrides), recipe.policy.model_name
    else:  # an override may give a hub model its revision
        recipe = load_recipe(args.recipe, [*names_it, *args.overrides])
    if args.k is not None:
        if recipe.offline and not recipe.has_rewards:
            raise BadInput(
                "-k counts sampled replies, and without env.rewards none are sampled. Remove it, or add some."
            )
        recipe = override_recipe(recipe, [f"{recipe.algorithm.section}.val_num_generations_per_prompt={args.k}"])
    with watching(on_stderr=args.json) as view:
        if not recipe.data.has_validation and recipe.data.train:
            view.warn("the recipe has no data.validation, so the rows come from data.train.")
            recipe = override_recipe(recipe, ["data.validation=${data.train}"])
        result = launch_evaluation(_evaluate_flow, recipe, model, view)
    if args.json:
        print(result.model_dump_json())
    elif recipe.has_rewards:
        replies = "one greedy reply" if result.k == 1 else f"{result.k} sampled replies"
        unscorable = f", {result.unscorable} unscorable replies left out" if result.unscorable else ""
        print(f"\n{printable(result.model)}: {result.prompts} prompts, {replies} each{unscorable}")
        rows = [[name, f"{value:.3f}", f"{low:.3f} to {high:.3f}"] for name, value, low, high in result.rows()]
        print(table(["", "value", "95% confidence interval"], rows))
    else:
        print(printable(f"\n{result.model}" + (f", against {recipe.policy.model_name}" if model else "")))
        print(table(["", "value"], [[name, f"{value:.4g}"] for name, value in result.metrics.items()]))


def _evaluate_flow() -> Any:
    from stepwell.flows import evaluate as flows  # imports Prefect, while its server starts

    return flows.evaluate, flows.evaluate_in_flow
