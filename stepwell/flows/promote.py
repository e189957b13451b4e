"""The flow that gives a run's registered model an alias, and the question that comes before it: who has it now?"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import get_run_logger
from pydantic import ValidationError

from stepwell.configs.base import error_text
from stepwell.configs.operations import MlflowConfig
from stepwell.errors import BadInput, RunFailed, StepwellError
from stepwell.flows.home import tracking_server
from stepwell.flows.reporting.ending import reporting_final_state
from stepwell.flows.stage import StageFlow, name_subflow
from stepwell.records.journal import Journal
from stepwell.records.lineage import final_model
from stepwell.records.tracking.registry import give_alias, registered_version
from stepwell.records.tracking.server import cause_of


def alias_holder(run_dir: str | Path, alias: str) -> str | None:
    """The version that has `alias` in the run's registered model, as `models:/NAME/VERSION`.

    None if no version has it, or the run's own, so that a pipeline which is run again decides as it did before.
    """
    with _version_of(run_dir, alias) as (client, version):
        holder = str(client.get_registered_model(version.name).aliases.get(alias, version.version))
        return None if holder == str(version.version) else f"models:/{version.name}/{holder}"


@StageFlow
def promote(run_dir: str | Path, alias: str, reason: str) -> str:
    """Gives the run's version in MLflow's registry an alias, and returns a sentence that says so.

    Args:
        run_dir: The folder of a completed run.
        alias: The alias, such as `champion`. Its holder loses it.
        reason: Why the version deserves it. It is kept in the version's tags.
    """
    with reporting_final_state():
        name_subflow(f"promote-to-{alias}")
        get_run_logger().info("%s", verdict := _promote(run_dir, alias, reason))
        return verdict


def _promote(run_dir: str | Path, alias: str, reason: str) -> str:
    with _version_of(run_dir, alias) as (client, version):
        return f"models:/{version.name}/{version.version}: {give_alias(client, version, alias, reason)}"


promote.standalone, promote.when_skipped = _promote, lambda verdict, *_, **__: verdict


@contextmanager
def _version_of(run_dir: str | Path, alias: str) -> Iterator[tuple[Any, Any]]:
    try:
        MlflowConfig(promote_to=alias)
    except ValidationError as error:
        raise BadInput(f"the alias {alias!r:.100} {error_text(error.errors()[0])}.") from None
    final_model(journal := Journal.existing(run_dir))
    server = tracking_server()
    try:
        client = server.connect()
        yield client, registered_version(client, journal)
    except StepwellError:
        raise
    except Exception as error:  # MLflow's stores raise many unrelated types
        raise RunFailed(f"MLflow's registry at {server.address} can't be used: {cause_of(error)}") from None
