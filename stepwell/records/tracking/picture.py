"""One picture of a run: its reward or loss curve, and where its time went."""

import math
from typing import TYPE_CHECKING

from stepwell.configs.recipe import Recipe
from stepwell.records import views
from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIMING = "timing/train/"


def draw(journal: Journal) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lines, panels = list(views.metrics(journal)), _panels(recipe_of(last_start(journal)))
    figure = Figure(figsize=(9, 4 + 2 * len(panels)), layout="constrained")
    *curves, times = figure.subplots(len(panels) + 1, sharex=True)
    for curve, (label, names) in zip(curves, panels.items(), strict=True):
        curve.set(ylabel=label)
        for name in names:
            if points := [(line["step"], line[name]) for line in lines if name in line]:
                curve.plot(*zip(*points, strict=True), "-" if name.startswith("train/") else "o", label=name)
    steps = [line for line in lines if f"{_TIMING}total_step_time" in line]
    seconds = [
        {key.removeprefix(_TIMING): value for key, value in line.items() if key.startswith(_TIMING)} for line in steps
    ]
    totals = [each.pop("total_step_time") for each in seconds]
    phases = {name: [each.get(name, 0) for each in seconds] for each in seconds for name in each}
    shown = {name: values for name, values in phases.items() if math.fsum(values) > 0.01 * math.fsum(totals)}
    shown["other"] = [max(0, total - sum(values[i] for values in shown.values())) for i, total in enumerate(totals)]
    if steps:
        edges = [*(line["step"] - 0.5 for line in steps), steps[-1]["step"] + 0.5]
        times.stackplot(edges, [[*values, 0] for values in shown.values()], labels=list(shown), step="post")
    curves[0].set(title=journal.folder.name.replace("$", r"\$"))
    times.set(xlabel="step", ylabel="seconds per step")
    times.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (*curves, times):
        axes.spines[["top", "right"]].set_visible(False)
        if axes.has_data():
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _panels(recipe: Recipe) -> dict[str, list[str]]:
    """The metrics of each panel, by its label."""
    panels = {}
    if recipe.offline:
        panels["loss"] = ["train/loss", "validation/loss"]
        accuracies = ["train/accuracy", "validation/preference_accuracy"] if recipe.dpo else []
        if accuracies := accuracies + ["validation/accuracy"] * (recipe.has_rewards and recipe.data.has_validation):
            panels["accuracy"] = accuracies
    elif recipe.has_rewards:
        panels["reward"] = ["train/reward", "validation/accuracy"]
    if recipe.distillation:
        panels["teacher KL"] = ["train/teacher_kl", "validation/teacher_kl"]
    return panels
