"""The embedded MLflow's database, shared by several hosts and by several versions of MLflow."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy

from stepwell.errors import BadInput
from stepwell.records.tracking.server import TrackingServer
from tests.mlflows import old_python

CONNECT = """
import sys
from pathlib import Path

from stepwell.records.tracking.server import TrackingServer

server = TrackingServer.embedded(Path(sys.argv[1]))
client = server.connect()
"""
KILLED_IN_A_MIGRATION = """
import os, signal, sqlalchemy

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def kill(connection, cursor, statement, *rest):
    if statement.lstrip().startswith("ALTER TABLE"):
        os.kill(os.getpid(), signal.SIGKILL)
"""
ON_NFS = """
import fcntl, sys

import mlflow

def flock(file, operation):
    print("locked")
    fcntl.lockf(file, operation)

fcntl.flock = flock
print("ready", flush=True)
sys.stdin.read()
"""
LOG_A_RUN = """
run = client.create_run(server.experiment_id(client, "shared"))
for step in range(20):
    client.log_metric(run.info.run_id, "reward", 1, step=step)
"""


def sql(home, statement):
    with closing(sqlite3.connect(home / "mlflow.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_an_interrupt_while_the_database_is_created_leaves_it_usable(tmp_path):
    def interrupt(connection, cursor, statement, *rest):
        if statement.lstrip().startswith("CREATE TABLE latest_metrics"):
            raise KeyboardInterrupt

    server, hook = TrackingServer.embedded(tmp_path), (sqlalchemy.Engine, "after_cursor_execute", interrupt)
    sqlalchemy.event.listen(*hook)
    try:
        with pytest.raises(KeyboardInterrupt):
            server.connect()
    finally:
        sqlalchemy.event.remove(*hook)
    client = server.connect()
    assert client.get_experiment(server.experiment_id(client, "again")).name == "again"
    assert sorted(file.name for file in tmp_path.glob("*") if file.suffix != ".lock") == ["mlflow.db"]


@pytest.mark.slow
def test_an_older_database_is_migrated_even_after_a_kill_in_the_middle(tmp_path, tmp_path_factory):
    server = TrackingServer.embedded(tmp_path)
    write = (
        f"import mlflow; c = mlflow.MlflowClient({server.uri!r}); c.log_metric(c.create_run('0').info.run_id, 'a', 7)"
    )
    subprocess.run([old_python(tmp_path_factory.mktemp("old")), "-c", write], cwd=tmp_path, check=True)
    before = sql(tmp_path, "SELECT sql FROM sqlite_master")
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_MIGRATION + CONNECT, tmp_path])
    assert killed.returncode == -signal.SIGKILL and sql(tmp_path, "SELECT sql FROM sqlite_master") == before

    warnings = []
    for _ in range(2):
        (run,) = server.connect(warnings.append).search_runs(["0"])
    assert run.data.metrics == {"a": 7} and len(warnings) == 1 and "was migrated" in warnings[0]
    assert not list(tmp_path.glob(".partial-*"))


def test_a_newer_database_is_explained_and_left_alone(tmp_path):
    sql(tmp_path, "CREATE TABLE alembic_version AS SELECT 'from the future' AS version_num")
    before = (tmp_path / "mlflow.db").read_bytes()
    with pytest.raises(BadInput, match=r"written by a newer MLflow .* Upgrade MLflow here, or set STEPWELL_HOME"):
        TrackingServer.embedded(tmp_path).connect()
    assert (tmp_path / "mlflow.db").read_bytes() == before


@pytest.mark.slow
def test_two_hosts_create_and_fill_one_database_over_nfs_without_a_write_ahead_log(tmp_path):
    hosts = []
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        env = os.environ | {"TMPDIR": str(tmp_path / name)}  # MLflow's own lock is in there
        command = [sys.executable, "-c", ON_NFS + CONNECT + LOG_A_RUN, tmp_path]
        hosts.append(subprocess.Popen(command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert [host.stdout.readline() for host in hosts] == ["ready\n"] * 2
    for host in hosts:
        host.stdin.close()
    assert [("locked" in host.stdout.read(), host.wait()) for host in hosts] == [(True, 0)] * 2
    assert sql(tmp_path, "SELECT count(*) FROM metrics") == [(40,)]
    assert sql(tmp_path, "PRAGMA journal_mode") == [("delete",)]

    assert sql(tmp_path, "PRAGMA journal_mode = WAL") == [("wal",)]
    TrackingServer.embedded(tmp_path).connect()
    assert sql(tmp_path, "PRAGMA journal_mode") == [("delete",)]
