"""Deploys a recipe to a work pool of the Prefect server that PREFECT_API_URL names.

python examples/work_pool.py RECIPE POOL RUNS_DIR
"""

import sys
from pathlib import Path

from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

import stepwell

recipe_file, pool, runs_dir = sys.argv[1:]
recipe = stepwell.load_recipe(recipe_file)

deployment = stepwell.train.to_deployment(
    recipe.name,
    work_pool_name=pool,
    parameters={"config": recipe.public()},
    # The workers have stepwell installed, so there is no code to fetch.
    entrypoint_type=EntrypointType.MODULE_PATH,
    # A worker starts each run in a temporary folder. Retry needs a run folder that outlasts it.
    job_variables={"env": {"STEPWELL_RUNS_DIR": str(Path(runs_dir).absolute())}},
    schedules=[Cron(recipe.schedule.cron, timezone=recipe.schedule.timezone)] if recipe.schedule.cron else [],
)
deployment.apply()
print(f"To start a run: prefect deployment run train/{recipe.name}")
