"""The file of results, a line for each run, and the summary over all of it."""

import json
from collections import Counter
from pathlib import Path

from benchmarks.soak.moments import FIRST_GUESS_S
from benchmarks.soak.plan import KINDS


def append(file: Path, result: dict) -> None:
    with file.open("ab", buffering=0) as stream:  # one write, so that parts may run side by side
        stream.write(json.dumps(result).encode() + b"\n")


def read(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def line(result: dict) -> str:
    scenario = "{workload}, {ranks} rank(s), {store}, sync {weight_sync}, MLflow {mlflow}".format(**result["scenario"])
    head = f"seed {result['seed']} ({scenario}): {len(result['faults'])} faults in {result['seconds']:.0f} s"
    return "\n  ".join([f"{head}, FAILED, see {result['folder']}", *result["findings"]]) if result["findings"] else head


def summary(results: list[dict]) -> str:
    faults = [fault for result in results for fault in result["faults"]]
    counts = Counter((fault["victim"], fault[key]) for fault in faults for key in ("kind", "moment"))
    totals, columns = Counter(fault["victim"] for fault in faults), [*KINDS, *FIRST_GUESS_S]
    victims = [[name, total, *(counts[name, column] for column in columns)] for name, total in totals.most_common()]
    victims.append(["all", *(sum(row[i] for row in victims) for i in range(1, len(columns) + 2))])
    spread = []
    for key in ("workload", "store", "ranks", "weight_sync", "mlflow"):
        for value in sorted({result["scenario"][key] for result in results}):
            runs = [result for result in results if result["scenario"][key] == value]
            spread.append([f"{key}: {value}", len(runs), sum(len(run["faults"]) for run in runs)])
    failed, minutes = [result for result in results if result["findings"]], sum(r["seconds"] for r in results) / 60
    versions = len({result["code"] for result in results})
    return "\n\n".join(
        [
            _table(["victim", "faults", *columns], victims),
            _table(["scenario", "runs", "faults"], spread),
            *map(line, failed),
            f"{len(faults)} faults in {len(results)} runs and {minutes:.1f} minutes, on {versions} version(s) of the "
            f"code. Runs that failed: {len(failed)}.",
        ]
    )


def _table(header: list[str], rows: list[list]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
