"""SFT, then GRPO, then evaluation and promotion, as one Prefect flow. Copy this folder and change it.

python pipeline.py                                # runs it; after a failure or a kill, goes on
python pipeline.py --deploy --cron "0 2 * * *"    # has `stepwell up` run it each night
"""

import stepwell  # before Prefect, whose telemetry this turns off

# isort: split
from pathlib import Path

from prefect import flow, get_run_logger

HERE = Path(__file__).parent


@flow
def pipeline(
    sft: str = "sft.yaml",
    grpo: str = "grpo.yaml",
    test: str = "test.yaml",
    alias: str = "champion",
    threshold: float | None = None,
) -> str:
    """Trains with SFT and then GRPO, and gives the model an alias in MLflow's registry if it earns that.

    Args:
        sft: The first stage's recipe, beside this file.
        grpo: The second stage's recipe. It starts from the first stage's model.
        test: The recipe whose validation rows and rewards judge the final model.
        alias: The alias to give.
        threshold: The accuracy that earns it. Without one, the model must beat the alias's holder.
    """
    with stepwell.pipeline_folder() as folder:
        # All at once, so that a mistake in the last is found before the first has trained.
        first, second, judge = (stepwell.load_recipe(HERE / name) for name in (sft, grpo, test))

        warm = stepwell.train(first, folder / "sft")
        final = stepwell.train(second, folder / "grpo", f"policy.model_name={warm.run_dir}\npolicy.revision=null")
        accuracy = stepwell.evaluate(judge, model=final.run_dir).accuracy

        if threshold is not None:
            earns_it, rival = accuracy >= threshold, f"the threshold is {threshold:.1%}"
        elif holder := stepwell.alias_holder(final.run_dir, alias):
            to_beat = stepwell.evaluate(judge, model=holder).accuracy
            earns_it, rival = accuracy > to_beat, f"that of {holder} is {to_beat:.1%}"
        else:
            earns_it, rival = True, "no other version has the alias"

        reason = f"its accuracy is {accuracy:.1%}, and {rival}."
        if earns_it:
            return stepwell.promote(final.run_dir, alias, reason)
        get_run_logger().warning("Not promoted: %s", reason)
        return f"The model is {final.model_dir}."


if __name__ == "__main__":
    stepwell.pipeline_command(pipeline)
