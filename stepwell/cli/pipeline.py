"""The command line of a file that defines a pipeline."""

import argparse
import inspect
import sys
from typing import Any, NoReturn

from pydantic import ValidationError

from stepwell.cli.text import printable
from stepwell.cli.watch import watching
from stepwell.configs.base import error_text
from stepwell.configs.schedule import ScheduleConfig
from stepwell.errors import BadInput, StepwellError
from stepwell.flows.pipeline_launch import checked_parameters, run_pipeline, schedule_pipeline
from stepwell.processes.leases import clear_leftovers


def pipeline_command(flow: Any) -> NoReturn:
    """Runs or deploys a Prefect flow as the command line asks, prints what it returns, and exits as `stepwell` does."""
    parser = argparse.ArgumentParser(description=inspect.getdoc(flow.fn), formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parameters", metavar="name=value", nargs="*", default=[], help="the flow's parameters")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--run-dir", metavar="DIR", help="the folder for its stages (default: under ./runs)")
    either.add_argument("--deploy", action="store_true", help="don't run it, but have `stepwell up` serve it")
    parser.add_argument("--cron", help='with --deploy: when it runs, such as "0 2 * * *"')
    parser.add_argument("--timezone", help="of --cron (default: UTC)")
    args = parser.parse_intermixed_args()
    if (args.cron and not args.deploy) or (args.timezone and not args.cron):
        parser.error("--cron needs --deploy, and --timezone needs --cron")
    try:
        if (result := _run(flow, args)) is not None:
            print(printable(str(result)))
    except StepwellError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
    sys.exit(0)


def _run(flow: Any, args: argparse.Namespace) -> Any:
    if wrong := [word for word in args.parameters if "=" not in word]:
        raise BadInput(f"{wrong[0]!r} is not a parameter. Write name=value.")
    pairs = (word.split("=", 1) for word in args.parameters)
    parameters = checked_parameters(flow, {name: None if value == "null" else value for name, value in pairs})
    clear_leftovers()
    if not args.deploy:
        with watching(lambda _: "Finished stages and steps are safe. To go on, repeat the command.") as view:
            return run_pipeline(flow, parameters, args.run_dir, view)
    try:
        schedule = ScheduleConfig(cron=args.cron, timezone=args.timezone or "UTC")
    except ValidationError as error:
        raise BadInput(f"--{error.errors()[0]['loc'][0]}: {error_text(error.errors()[0])}.") from None
    return schedule_pipeline(flow, parameters, schedule)
