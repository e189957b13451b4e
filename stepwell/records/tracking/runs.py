"""Finds or creates a journal's MLflow run, and describes it."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import xxhash

from stepwell.configs.recipe import flatten
from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal
from stepwell.records.lineage import starting_run
from stepwell.records.schema import End, Link, Origin, Start
from stepwell.records.tracking.card import ALGORITHM_TAG, algorithm_name
from stepwell.records.tracking.notes import DESCRIPTION_TAG, PREFECT_NAME_TAG, show_ranking
from stepwell.records.tracking.ownership import FOLDER_TAG, ID_TAG, own_run, owner_tags
from stepwell.records.tracking.server import TrackingServer

if TYPE_CHECKING:
    from mlflow import MlflowClient

STATE_TAG = "stepwell.state"
_GROUP_TAG, _PARENT_TAG = "stepwell.group", "mlflow.parentRunId"
_STATUS = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


def open_run(client: "MlflowClient", server: TrackingServer, journal: Journal, note: Callable[[str], None]) -> Any:
    """Finds the run by its tags, so that neither a kill before the link is written nor a lost link makes a second."""
    header, settings = journal.header(), recipe_of(last_start(journal)).logger.mlflow
    experiment = server.experiment_id(client, settings.experiment_name)
    candidates, link = _search(client, experiment, header.run_id), journal.mlflow_links.last_intact()
    if not candidates and link and link.id.isalnum():  # a header that was rebuilt has a new id
        candidates = list(client.search_runs([experiment], f"attributes.run_id = '{link.id}'"))
    if not (run := own_run(client, candidates, journal)):
        tags = owner_tags(journal)
        if parent := header.parent:
            tags |= {"stepwell.forked_from": parent.folder, "stepwell.fork_step": str(parent.step)}
            tags |= {_PARENT_TAG: parent.mlflow_run_id} if parent.mlflow_run_id else {}
        elif origin := starting_run(journal):
            tags |= _tags_of_child(client, origin, last_start(journal).inputs.model.registered, experiment)
        if candidates:
            other = next((each for each in candidates if link and each.info.run_id == link.id), candidates[0]).data.tags
            if PREFECT_NAME_TAG in other:  # that name is in the copied journal too, and is not the copy's
                tags[PREFECT_NAME_TAG] = other[PREFECT_NAME_TAG]
            note(f"This folder gets an MLflow run of its own. The earlier one stays with {other.get(FOLDER_TAG)}.")
        run = client.create_run(experiment, int(header.time * 1000), tags, journal.folder.name)
    run_id = run.info.run_id
    if settings.group and run.data.tags.get(_GROUP_TAG) != settings.group:
        group = group_run(client, experiment, settings.group)
        log(client, run_id, {_PARENT_TAG: group.info.run_id, _GROUP_TAG: settings.group})
    if not link or (link.address, link.id) != (server.address, run_id):
        journal.mlflow_links.append(Link(address=server.address, id=run_id, page=_page(run)))
    _describe(client, run, journal)
    return run


def _tags_of_child(client: "MlflowClient", origin: Origin, registered: str | None, experiment: str) -> dict[str, str]:
    """Links a run to the one that made its starting model, if this server has that run."""
    tags = {"stepwell.started_from": origin.folder, "stepwell.started_from_step": str(origin.step)}
    parent = None
    with suppress(Exception):  # it may be on another server, or hidden from this user
        parent = client.get_run(origin.mlflow_run_id) if origin.mlflow_run_id else None
    if not (parent := parent or next(iter(_search(client, experiment, origin.run_id)), None)):
        return tags
    tags["stepwell.started_from_run"] = parent.info.run_id
    tags[DESCRIPTION_TAG] = f"[Open the run that made its starting model]({_page(parent).removeprefix('/')})"
    # A model that is trained on from the registry each night would sink one level deeper in the table each night.
    is_nested = not registered and parent.info.experiment_id == experiment
    return tags | ({_PARENT_TAG: parent.info.run_id} if is_nested else {})


def _page(run: Any) -> str:
    return f"/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}?workflowType=machine_learning"


def end_run(client: "MlflowClient", run_id: str, end: End) -> None:
    """MLflow's status for a run that was stopped is KILLED. The tag says why."""
    reason = end.message.partition("\n")[0]
    log(client, run_id, {STATE_TAG: f"{end.state}: {reason}" if reason else end.state})
    client.set_terminated(run_id, _STATUS[end.state], int(end.time * 1000))


def group_run(client: "MlflowClient", experiment: str, group: str) -> Any:
    """The parent of the runs that name the same `logger.mlflow.group`."""
    our_id = f"group-{xxhash.xxh3_64_hexdigest(group.encode())}"
    found = _search(client, experiment, our_id)
    run = found[0] if found else client.create_run(experiment, None, {ID_TAG: our_id}, group)
    client.set_terminated(run.info.run_id)  # it does no work of its own
    return run


def log_ranking(server: TrackingServer, experiment_name: str, group: str, ranking: str) -> None:
    """Shows a sweep's Markdown table in its parent run, beside whatever notes the user has typed there."""
    client = server.connect()
    run_id = group_run(client, server.experiment_id(client, experiment_name), group).info.run_id
    show_ranking(client, run_id, ranking)
    client.log_text(run_id, ranking, "ranking.md")


def _search(client: "MlflowClient", experiment: str, our_id: str) -> list[Any]:
    return list(client.search_runs([experiment], f"tags.`{ID_TAG}` = '{our_id}'"))


def _describe(client: "MlflowClient", run: Any, journal: Journal) -> None:
    start, run_id, known = last_start(journal), run.info.run_id, run.data.params
    settings = flatten(start.recipe)
    settings |= {key: value for key, value in start.defaults.items() if settings.get(key) is None}
    settings |= {f"data.{split}_fingerprint": d.digest for split, d in start.inputs.data.items()}
    settings["policy.revision"] = start.inputs.model.registered or start.inputs.model.revision
    settings = {legal_name(key): _as_text(value) for key, value in settings.items()}
    tags = {
        **owner_tags(journal),
        ALGORITHM_TAG: algorithm_name(recipe_of(start)),
        **{f"version.{name}": version for name, version in start.versions.items()},
        # A param can't change, so what a resume changed is a tag.
        **{f"resumed.{key}": value for key, value in settings.items() if known.get(key, value) != value},
    }
    log(client, run_id, tags, params={key: value for key, value in settings.items() if key not in known})
    _log_datasets(client, run_id, start)
    if not journal.ending():
        log(client, run_id, {STATE_TAG: "running"})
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
