"""One picture of a run: its reward curve, and where its time went."""

import math
from typing import TYPE_CHECKING

from stepwell.records import views
from stepwell.records.journal import Journal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIMING = "timing/train/"


def draw(journal: Journal) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lines = list(views.metrics(journal))
    figure = Figure(figsize=(9, 6), layout="constrained")
    curve, times = figure.subplots(2, sharex=True)
    for name, style in (("train/reward", "-"), ("validation/accuracy", "o")):
        if points := [(line["step"], line[name]) for line in lines if name in line]:
            curve.plot(*zip(*points, strict=True), style, label=name)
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
    curve.set(title=journal.folder.name.replace("$", r"\$"), ylabel="reward")
    times.set(xlabel="step", ylabel="seconds per step")
    times.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (curve, times):
        axes.spines[["top", "right"]].set_visible(False)
        if axes.has_data():
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
