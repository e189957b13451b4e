"""`status`, `metrics` and `rollouts`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator

from stepwell.cli.examples import examples
from stepwell.cli.rollouts import overview, transcript
from stepwell.cli.text import printable, table
from stepwell.errors import BadInput
from stepwell.records import views
from stepwell.records.episode_traces import episodes_folder
from stepwell.records.journal import Journal
from stepwell.records.rollouts import episodes


def status(args: Namespace) -> None:
    report = views.status(journal := Journal.existing(args.dir))
    _warn_of_damage(journal)
    if args.json:
        print(json.dumps(report))
        return
    mlflow = report["mlflow"]
    lines = {
        "State": report["state"] + (f": {printable(report['message'])}" if report["message"] else ""),
        "Step": report["step"],
        "Fingerprint": report["fingerprint"],
        "Exact": "yes" if report["exact"] else f"no: {report['inexact_because']}",
        "Parent": report["parent"] and printable("{folder}, step {step}".format_map(report["parent"])),
        "MLflow run": mlflow["run_id"] and f"{mlflow['run_id']} in {mlflow['tracking_uri']}",
        "Prefect run": report["prefect"]["flow_run_id"],
    }
    print("\n".join(f"{label:<13}{value}" for label, value in lines.items() if value is not None))
    for title, rows in (("Workers", report["workers"]), ("Recoveries", report["recoveries"])):
        if rows:
            print(f"\n{title}\n{table(list(rows[0]), [list(row.values()) for row in rows])}")


def metrics(args: Namespace) -> None:
    lines = views.metrics(journal := Journal.existing(args.dir))
    if args.json:
        for line in lines:
            print(json.dumps(line))
    else:
        columns = views.headlines(found := list(lines))
        print(table(["step", *columns], [[line["step"], *map(line.get, columns.values())] for line in found]))
    _warn_of_damage(journal)


def rollouts(args: Namespace) -> None:
    journal, wanted = Journal.existing(args.dir), args.episode
    if args.json and wanted is None:
        lines = map(json.dumps, views.rollouts(journal, args.step))
        sys.stdout.writelines(f"{line}\n" for line in lines)
        return
    found = episodes(journal, args.step)
    if wanted is not None and not (found := [episode for episode in found if episode.number == wanted]):
        listing = f"stepwell rollouts {journal.quoted} --step {args.step}"
        raise BadInput(f"--episode: step {args.step} has no episode {wanted}. `{listing}` lists those that it has.")
    text: Iterator[str]
    if args.json:
        text = map(json.dumps, found[0].rows)
    elif views.algorithm_of(journal) != "grpo":
        text = examples(found, journal.starting_model, is_whole=wanted is not None)
    else:
        text = overview(found) if wanted is None else transcript(found[0])
    sys.stdout.writelines(f"{line}\n" for line in text)
    if any(episode.ending and not episode.trace for episode in found):
        folder = episodes_folder(journal.folder, "train", args.step)
        print(
            printable(f"warning: traces in {folder} are missing or damaged, so details are left out."), file=sys.stderr
        )


def _warn_of_damage(journal: Journal) -> None:
    for file in views.left_out(journal):
        problem = f"{file} is {'damaged' if file.exists() else 'missing'}, and is left out."
        print(
            printable(f"warning: {problem} `stepwell resume {journal.quoted}` rebuilds what it can."), file=sys.stderr
        )
