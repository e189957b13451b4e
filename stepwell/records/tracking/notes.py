"""A run's name and description. Users edit both in the UI, so we change only what we wrote ourselves."""

import re
from pathlib import PurePath
from typing import TYPE_CHECKING

from stepwell.records.journal import Journal
from stepwell.records.tracking.ownership import FOLDER_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

PREFECT_NAME_TAG = "prefect.flow_run_name"
_PREFECT_ID_TAG, DESCRIPTION_TAG = "prefect.flow_run_id", "mlflow.note.content"
_LINK = re.compile(r"\[Open this run in Prefect\]\([^)\s]*\)")
_RANKING = re.compile(r"^\| rank \|.*(\n\|.*)*", re.MULTILINE)
_LONGEST = 5000
"""Servers cut a longer tag, or refuse it."""


def link_to_prefect(client: "MlflowClient", run_id: str, journal: Journal) -> None:
    """Links to the newest flow run, and takes the last name that a flow run was given."""
    if not (links := journal.prefect_links.all_intact()):
        return
    run = client.get_run(run_id)
    tags, link = run.data.tags, links[-1]
    description = tags.get(DESCRIPTION_TAG, "")
    if tags.get(_PREFECT_ID_TAG) != link.id or _LINK.search(description):
        _put_part(client, run_id, description, _LINK, f"[Open this run in Prefect]({link.address}{link.page})")
        client.set_tag(run_id, _PREFECT_ID_TAG, link.id)
    name = next((each.name[:250] for each in reversed(links) if each.name), None)
    if name and name != tags.get(PREFECT_NAME_TAG):
        if run.info.run_name in (PurePath(tags[FOLDER_TAG]).name, tags.get(PREFECT_NAME_TAG)):
            client.update_run(run_id, name=name)
        client.set_tag(run_id, PREFECT_NAME_TAG, name)


def show_ranking(client: "MlflowClient", run_id: str, table: str) -> None:
    """Puts as many rows as fit in place of the last ranking."""
    description = client.get_run(run_id).data.tags.get(DESCRIPTION_TAG, "")
    room = max(0, _LONGEST - len(_RANKING.sub("", description, count=1)) - 2)
    if rows := f"{table}\n"[:room].rpartition("\n")[0]:
        _put_part(client, run_id, description, _RANKING, rows)


def _put_part(client: "MlflowClient", run_id: str, description: str, old: re.Pattern[str], new: str) -> None:
    text, found = old.subn(lambda _: new, description, count=1)
    if not found:
        text = f"{description}\n\n{new}" if description else new
    if text != description and len(text) <= max(_LONGEST, len(description)):
        client.set_tag(run_id, DESCRIPTION_TAG, text)
