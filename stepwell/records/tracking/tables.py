"""Samples with images, as tables that MLflow's UI draws.

Not `log_table`, which uploads an image again for each row, appends to a table that is logged twice, and lists every
table in one tag until that is cut off.
"""

import json
import math
import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from PIL import Image

from stepwell.records.journal import Journal
from stepwell.records.schema import ShownSample
from stepwell.records.thumbnails import MAX_SHOWN, thumbnail
from stepwell.records.tracking.artifacts import new_artifact

if TYPE_CHECKING:
    from mlflow import MlflowClient

_FOLDER = "table_images"
_BLANK = "none.png"
_TAG = "mlflow.loggedArtifacts"
"""The UI draws the files in this list as tables, and shows any other as JSON."""
_TAG_CHARACTERS = 5000
"""The most that every server takes."""
_LATEST = 30
_OURS = re.compile(r"(?:rollouts|validation)/step-(\d+)\.json")


class SampleTables:
    def __init__(self, client: "MlflowClient", run_id: str, journal: Journal) -> None:
        self._client, self._run_id, self._journal = client, run_id, journal
        listed = client.list_artifacts(run_id, _FOLDER)
        self._uploaded = {PurePosixPath(each.path).name for each in listed}

    def log(self, path: str, samples: list[ShownSample]) -> None:
        count = min(MAX_SHOWN, max(len(sample.images) for sample in samples))
        fields = [name for name in ShownSample.model_fields if name != "images"]
        fields = [name for name in fields if any(getattr(sample, name) is not None for sample in samples)]
        rows = [
            [self._cell(name) for name in [*sample.images, *[None] * count][:count]]
            + [getattr(sample, name) for name in fields]
            for sample in samples
        ]
        columns = [f"image {number}" for number in range(1, count + 1)] + fields
        with new_artifact(self._client, self._run_id, self._journal, path) as file:
            file.write_text(json.dumps({"columns": columns, "data": rows}, indent=2))
        listed = json.loads(self._client.get_run(self._run_id).data.tags.get(_TAG, "[]"))
        if (entry := {"path": path, "type": "table"}) not in listed:
            self._client.set_tag(self._run_id, _TAG, _thinned([*listed, entry]))

    def _cell(self, name: str | None) -> dict[str, str]:
        """The UI reports an error for an empty cell in a column of images, so that gets a blank one."""
        file = thumbnail(self._journal, name) if name else None
        stored = file.name if file else _BLANK
        if stored not in self._uploaded:
            if file:
                self._client.log_artifact(self._run_id, str(file), _FOLDER)
            else:
                with new_artifact(self._client, self._run_id, self._journal, f"{_FOLDER}/{_BLANK}") as blank:
                    Image.new("RGBA", (1, 1)).save(blank)
            self._uploaded.add(stored)
        return {"type": "image", "filepath": f"{_FOLDER}/{stored}", "compressed_filepath": f"{_FOLDER}/{stored}"}


def _thinned(listed: list[dict[str, Any]]) -> str:
    """Keeps the user's own tables, the first and the latest of ours, and evenly spaced steps between those."""

    def worth(entry: dict[str, Any]) -> float:
        step = int(match[1]) if (match := _OURS.fullmatch(entry["path"])) else 0
        return step & -step if step > 1 else math.inf  # the highest power of 2 that divides it

    while len(text := json.dumps(listed, separators=(",", ":"))) > _TAG_CHARACTERS:
        listed.remove(min(listed[:-_LATEST] or listed, key=worth))
    return text
