"""`doctor`: tries this machine and each installed backend, and prints what a bug report needs."""

import json
from argparse import Namespace
from collections import Counter

from stepwell.cli.text import one_line
from stepwell.errors import RunFailed
from stepwell.processes.leases import scratch_folder
from stepwell.workers.doctor.checks import Check, Doctor
from stepwell.workers.doctor.machine import describe_machine, library_versions, listed_gpus, relevant_variables


def doctor(args: Namespace) -> None:
    machine, gpus, versions, variables = describe_machine(), listed_gpus(), library_versions(), relevant_variables()
    if not args.json:
        lines = machine | {
            "GPUs": "; ".join(f"{count} x {gpu}" for gpu, count in Counter(gpus).items()) or "none",
            "versions": ", ".join(map(" ".join, versions.items())),
            "variables": " ".join(map("=".join, variables.items())) or "none that matter",
        }
        print("\n".join(f"{name:<12}{one_line(text, 2000)}" for name, text in lines.items()))
        print("\nTrying a tiny random model. This takes a few minutes.", flush=True)
    checks = []
    with scratch_folder("stepwell-doctor-") as folder:
        for check in Doctor(folder, driver_sees_gpus=bool(gpus)).checks():
            checks.append(check)
            if not args.json:
                _show(check)
    failed = [check.name for check in checks if check.state == "failed"]
    if args.json:
        facts = {"machine": machine, "gpus": gpus, "versions": versions, "variables": variables}
        print(json.dumps({"ok": not failed, **facts, "checks": [check.model_dump() for check in checks]}))
    elif not failed:
        print("\nAll that was tried works.")
    if failed:
        raise RunFailed(f"these checks failed: {'; '.join(failed)}. Put all of this output in a bug report.")


def _show(check: Check) -> None:
    seconds = "" if check.state == "skipped" else f" ({check.seconds:.0f} s)"
    print(f"{check.state:<8}{check.name}: {one_line(check.detail, 500)}{seconds}", flush=True)
    for line in check.output:
        print(f"        | {one_line(line, 300)}", flush=True)
