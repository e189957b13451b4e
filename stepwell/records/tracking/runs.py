"""Finds or creates a journal's MLflow run, and describes it."""

import json
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import xxhash

from stepwell.configs.recipe import flatten
from stepwell.configs.secrets import redact
from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal
from stepwell.records.schema import Link, Start
from stepwell.records.tracking.server import TrackingServer

if TYPE_CHECKING:
    from mlflow import MlflowClient


def open_run(client: "MlflowClient", server: TrackingServer, journal: Journal) -> Any:
    header, settings = journal.header(), recipe_of(last_start(journal)).logger.mlflow
    experiment = server.experiment_id(client, settings.experiment_name)
    tags = {}
    if parent := header.parent:
        tags = {"stepwell.forked_from": parent.folder, "stepwell.fork_step": str(parent.step)}
        tags |= {"mlflow.parentRunId": parent.mlflow_run_id} if parent.mlflow_run_id else {}
    if settings.group:
        tags["mlflow.parentRunId"] = group_run(client, experiment, settings.group).info.run_id
    run = _find_or_create(client, experiment, header.run_id, journal.folder.name, tags, int(header.time * 1000))
    log(client, run.info.run_id, tags)  # the group may be new
    link, address = journal.mlflow_links.last(), redact(server.uri)
    if not link or (link.address, link.id) != (address, run.info.run_id):
        journal.mlflow_links.append(
            Link(
                address=address,
                id=run.info.run_id,
                page=f"/#/experiments/{experiment}/runs/{run.info.run_id}?workflowType=machine_learning",
            )
        )
    _describe(client, run, journal)
    return run


def group_run(client: "MlflowClient", experiment: str, group: str) -> Any:
    """The parent of the runs that name the same `logger.mlflow.group`."""
    run = _find_or_create(client, experiment, f"group-{xxhash.xxh3_64_hexdigest(group.encode())}", group, {}, None)
    client.set_terminated(run.info.run_id)  # it does no work of its own
    return run


def _find_or_create(
    client: "MlflowClient", experiment: str, our_id: str, name: str, tags: dict[str, str], start_ms: int | None
) -> Any:
    """By tag, so that a driver killed between creating the run and recording that makes no second one."""
    found = client.search_runs([experiment], f"tags.`stepwell.run_id` = '{our_id}'")
    return found[0] if found else client.create_run(experiment, start_ms, tags | {"stepwell.run_id": our_id}, name)


def _describe(client: "MlflowClient", run: Any, journal: Journal) -> None:
    start, run_id, known = last_start(journal), run.info.run_id, run.data.params
    settings = flatten(start.recipe) | {f"data.{split}_fingerprint": d.digest for split, d in start.inputs.data.items()}
    settings["policy.revision"] = start.inputs.model.registered or start.inputs.model.revision
    settings = {legal_name(key): _as_text(value) for key, value in settings.items()}
    tags = {
        "stepwell.run_dir": journal.folder,
        **{f"version.{name}": version for name, version in start.versions.items()},
        # A param can't change, so what a resume changed is a tag.
        **{f"resumed.{key}": value for key, value in settings.items() if known.get(key, value) != value},
    }
    log(client, run_id, tags, params={key: value for key, value in settings.items() if key not in known})
    _log_datasets(client, run_id, start)
    client.log_artifact(run_id, str(journal.folder / "recipe.yaml"))
    client.update_run(run_id, status="RUNNING")


def _log_datasets(client: "MlflowClient", run_id: str, start: Start) -> None:
    from mlflow.entities import Dataset, DatasetInput, InputTag

    for split, data in start.inputs.data.items():
        source, profile = json.dumps({"uri": data.source}), json.dumps({"num_rows": data.rows})
        dataset = Dataset(PurePath(data.source).name, data.digest, "local", source, profile=profile)
        client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", split)])])


def log(client: "MlflowClient", run_id: str, tags: dict[str, Any], params: dict[str, str] | None = None) -> None:
    from mlflow.entities import Param, RunTag

    client.log_batch(
        run_id,
        params=[Param(key, value) for key, value in (params or {}).items()],
        tags=[RunTag(key, _as_text(value)) for key, value in tags.items()],
    )


def legal_name(name: str) -> str:
    return "".join(c if c.isalnum() or c in "_-./ " else "_" for c in name)[:240]


def _as_text(value: Any) -> str:
    return (json.dumps(value) if isinstance(value, list | bool | None) else str(value))[:5000]
