"""`up`: runs the Prefect and MLflow servers and the runner until Ctrl-C."""

from argparse import Namespace
from contextlib import suppress

from stepwell.cli.capture import capture_output
from stepwell.cli.progress import TerminalView
from stepwell.cli.signals import graceful_shutdown
from stepwell.configs.loader import load_recipe
from stepwell.configs.recipe import Recipe
from stepwell.configs.secrets import is_masked
from stepwell.flows.home import MLFLOW_PORT, PREFECT_PORT
from stepwell.flows.services.guard import LOOPBACK
from stepwell.flows.up import supervise


def up(args: Namespace) -> None:
    recipes = [load_recipe(name) for name in args.recipes or ["quickstart"]]
    addresses = supervise.Addresses(args.host, args.prefect_port or PREFECT_PORT, args.mlflow_port or MLFLOW_PORT)
    with capture_output() as capture, suppress(KeyboardInterrupt), graceful_shutdown(lambda: None):
        view = TerminalView(capture, plain=True)

        def ready(prefect: str, mlflow: str) -> None:
            view.note(f"Prefect  {prefect}\nMLflow   {mlflow}")
            view.note(f"Recipes  {', '.join(map(_describe, recipes))}\nPress Ctrl-C to stop.")
            if args.host not in LOOPBACK:
                view.warn(f"both servers listen on {args.host} without TLS. Put them behind a proxy that has it.")
            for recipe in recipes:
                if is_masked(recipe.public()):
                    view.warn(
                        f"{recipe.name} holds a secret, which its deployment won't. Read it from the environment."
                    )

        supervise.up(recipes, addresses, view, ready)
    print("Stopped.")


def _describe(recipe: Recipe) -> str:
    return (
        f"{recipe.name} ({recipe.schedule.cron}, {recipe.schedule.timezone})" if recipe.schedule.cron else recipe.name
    )
