"""`status`, `metrics` and `rollouts`."""

import json
import sys
from argparse import Namespace
from itertools import groupby

from stepwell.cli.text import one_line, printable, table
from stepwell.records import views
from stepwell.records.journal import Journal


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
        rows = [[line["step"], *map(line.get, views.HEADLINE_METRICS.values())] for line in lines]
        print(table(["step", *views.HEADLINE_METRICS], rows))
    _warn_of_damage(journal)


def rollouts(args: Namespace) -> None:
    samples = views.rollouts(Journal.existing(args.dir), args.step)
    if args.json:
        for sample in samples:
            print(json.dumps(sample))
        return
    for group, members in groupby(samples, lambda sample: sample["group"]):
        replies = list(members)
        print(f"Group {group}: {one_line(replies[0]['prompt'], 1000)}")
        if replies[0]["answer"] is not None:
            print(f"Answer: {one_line(str(replies[0]['answer']), 1000)}")
        columns = ["reward", "advantage", "finish_reason", "completion"]
        print(table(columns, [[reply[name] for name in columns] for reply in replies]), end="\n\n")


def _warn_of_damage(journal: Journal) -> None:
    for file in views.left_out(journal):
        problem = f"{file} is {'damaged' if file.exists() else 'missing'}, and is left out."
        print(
            printable(f"warning: {problem} `stepwell resume {journal.quoted}` rebuilds what it can."), file=sys.stderr
        )
