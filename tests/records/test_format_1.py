"""`format-1/` is a run folder as the first release wrote it, less its model files. It must always open."""

import shutil
from pathlib import Path

from stepwell.records import views
from stepwell.records.fork import retained_steps
from stepwell.records.identity import differences, last_start, recipe_of
from stepwell.records.journal import Journal


def test_a_format_1_folder_opens_whole(tmp_path):
    journal = Journal.existing(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run"))
    status, start = views.status(journal), last_start(journal)
    assert (status["state"], status["step"], status["fingerprint"]) == ("completed", 1, "4198646129bf657e")
    assert [recovery["role"] for recovery in status["recoveries"]] == ["scorer"]
    assert [line["step"] for line in views.metrics(journal)] == [0, 1]
    samples = list(views.rollouts(journal, 1))
    assert [sample["reward"] for sample in samples] == [sum(sample["completion_ids"]) % 11 / 10 for sample in samples]
    assert len(samples) == 6 and retained_steps(journal) == [0, 1]
    assert journal.commits[1].settings == recipe_of(start).update_settings()
    assert differences(start, recipe_of(start), start.inputs) == {}
