"""`train`, `resume` and `fork`: three ways to say which recipe runs in which folder."""

from argparse import Namespace

from stepwell.configs.loader import load_recipe, override_recipe


def train(args: Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    from stepwell.cli.watch import run_and_watch  # after the recipe, whose errors should be instant

    run_and_watch(recipe, args.run_dir)


def resume(args: Namespace) -> None:
    from stepwell.cli.watch import open_stored_run, run_and_watch
    from stepwell.records.identity import last_start, recipe_of

    journal = open_stored_run(args.dir)
    recipe = override_recipe(recipe_of(last_start(journal)), args.overrides, run=journal.quoted)
    run_and_watch(recipe, journal.folder, resuming=True)


def fork(args: Namespace) -> None:
    from stepwell.cli.watch import open_stored_run, run_and_watch
    from stepwell.records.fork import ForkPoint
    from stepwell.records.identity import last_start, recipe_of

    point = ForkPoint(open_stored_run(args.dir), args.step)
    recipe = override_recipe(recipe_of(last_start(point.journal)), args.overrides, run=point.journal.quoted)
    point.check_retained()
    run_and_watch(recipe, args.run_dir, point)
