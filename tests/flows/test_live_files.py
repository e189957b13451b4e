import os
from uuid import uuid4

from stepwell.flows.home import home
from stepwell.flows.liveness import mark_crashed_runs


def test_another_server_s_run_is_kept_for_it_and_strange_files_block_nothing(prefect, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_HOME", str(tmp_path))
    recent, forgotten, of_nfs = (home("live") / str(name) for name in (uuid4(), uuid4(), ".nfs0001"))
    for file in (recent, forgotten, of_nfs):
        file.touch()
    os.utime(forgotten, (0, 0))
    (folder := home("live") / "folder").mkdir()
    mark_crashed_runs()
    assert set(home("live").iterdir()) == {recent, of_nfs, folder}
