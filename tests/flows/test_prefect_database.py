"""The embedded Prefect server's database: busy, damaged, too new, and in use."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest

from stepwell.flows.home import Servers, holding_up_lock, write_servers
from stepwell.flows.services.prefect_database import open_database
from stepwell.flows.services.prefect_server import prefect_api
from tests.project import free_port

pytestmark = pytest.mark.slow


@contextmanager
def server_in(home, named=""):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPWELL_HOME", str(home))
        patch.setenv("PREFECT_API_URL", named)
        with prefect_api() as api:
            api.wait()
            with httpx.Client(base_url=api.url, auth=tuple(api.auth.split(":")), timeout=120) as client:
                yield api, client


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A running server's client and database, and the path that creates a run."""
    home = tmp_path_factory.mktemp("home")
    with server_in(home) as (_, client):
        flow = client.post("flows/", json={"name": "flow"}).json()["id"]
        deployment = {"name": "it", "flow_id": flow, "enforce_parameter_schema": False}
        create = f"deployments/{client.post('deployments/', json=deployment).json()['id']}/create_flow_run"
        yield client, home / "prefect/prefect.db", create


@pytest.fixture
def file(live, tmp_path):
    """A sound database that no server uses."""
    (tmp_path / "prefect").mkdir()
    with connect(live[1]) as source, connect(tmp_path / "prefect/prefect.db") as copy:
        source.backup(copy)
    return tmp_path / "prefect/prefect.db"


def connect(file):
    return closing(sqlite3.connect(file, timeout=60, isolation_level=None))


def opened(file):
    with ExitStack() as serving:
        return open_database(file.parent, file.parent.parent / "scratch", serving)


def flows_in(file):
    with connect(file) as connection:
        return {name for (name,) in connection.execute("SELECT name FROM flow")}


def in_wal_mode(file, then):
    """As stepwell 0.1.0's server has it, with a flow that is only in the log."""
    code = f"""
import os, sqlite3
connection = sqlite3.connect({str(file)!r}, isolation_level=None)
connection.execute("PRAGMA journal_mode = WAL")
connection.execute("UPDATE flow SET name = 'logged'")
print(flush=True)
{then}
"""
    process = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() and file.with_name("prefect.db-wal").stat().st_size
    return process


def half(data):
    return data[: len(data) // 2]


PLAIN_PREFECT = """
import asyncio, json
from prefect.server.api.server import create_api_app
from prefect.server.database import provide_database_interface

asyncio.run(provide_database_interface().create_db())
print(json.dumps(create_api_app().openapi()["paths"]))
"""


def test_a_new_database_and_the_routes_are_those_that_prefect_makes_by_itself(live, tmp_path):
    def schema(file):
        with connect(file) as connection:
            rows = connection.execute("SELECT sql FROM sqlite_master UNION SELECT * FROM alembic_version")
            # The order of a table's constraints differs from one process to the next.
            return sorted(sorted(line.strip(", \t") for line in sql.splitlines()) for (sql,) in rows if sql)

    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    plain = json.loads(subprocess.check_output([sys.executable, "-c", PLAIN_PREFECT], env=env, cwd=tmp_path))
    assert schema(live[1]) == schema(tmp_path / "prefect.db") and len(schema(live[1])) > 100
    assert live[0].get("openapi.json").json()["paths"] == plain and len(plain) > 100


def test_a_run_is_created_although_another_process_is_writing(live):
    """Prefect's own transaction reads the deployment, and then fails at once for want of the write lock."""
    client, file, create = live
    with ThreadPoolExecutor(1) as pool, connect(file) as writer:
        writer.execute("BEGIN IMMEDIATE")
        writer.execute("UPDATE flow SET tags = '[\"written\"]'")
        response = pool.submit(client.post, create, json={})
        for _ in range(30):  # each takes as many turns of the server as that request needs to reach its write
            assert client.post("flow_runs/count").json() == 0
        assert not response.done(), response.result()
        writer.execute("COMMIT")
        assert response.result().status_code == 201


def test_runs_that_are_created_at_once_are_all_taken(live):
    client, _, create = live
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda _: client.post(create, json={}).status_code, range(60))) == [201] * 60


@pytest.mark.parametrize(
    "damage",
    [
        half,
        lambda data: b"",
        lambda data: b"text" + data[4:],
        lambda data: data.replace(b"CREATE TABLE", b"CREATE \xffABLE"),
        lambda data: half(data) + bytes(40_000) + data[len(data) // 2 + 40_000 :],
    ],
    ids=["half", "empty", "header", "schema", "pages"],
)
def test_a_damaged_database_is_set_aside_whole(file, damage):
    file.write_bytes(damaged := damage(file.read_bytes()))
    database = opened(file)
    (aside,) = file.parent.glob("damaged-*")
    assert (database.file, database.is_temporary, file.exists()) == (file, False, False)
    assert f"{file} was damaged" in database.news and str(aside) in database.news
    assert (aside / "prefect.db").read_bytes() == damaged


@pytest.mark.parametrize(
    ("suffix", "flows"), [(None, {"logged"}), ("-shm", {"logged"}), ("-wal", {"flow"}), ("", None)]
)
def test_a_write_ahead_log_is_taken_over_as_far_as_it_is_sound(file, suffix, flows):
    in_wal_mode(file, then="os._exit(0)").communicate()
    if suffix is not None:
        cut = file.with_name(f"prefect.db{suffix}")
        cut.write_bytes(half(cut.read_bytes()))
    news = opened(file).news
    assert not list(file.parent.glob("*-wal"))
    if flows:
        assert (news, flows_in(file), file.read_bytes()[18:20]) == ("", flows, b"\1\1")
    else:
        assert "was damaged" in news and not file.exists()


def test_a_database_that_is_open_in_wal_mode_is_left_alone(file):
    """Its server may be on another host."""
    process = in_wal_mode(file, then="input()")
    database = opened(file)
    process.communicate(b"\n")
    assert database.is_temporary and "earlier stepwell" in database.news


def test_a_newer_prefect_s_database_is_explained_and_left_alone(file, project):
    with connect(file) as connection:
        connection.execute("UPDATE alembic_version SET version_num = 'f00ba4f00ba4'")
    before = file.read_bytes()
    assert opened(file).is_temporary
    project.env |= {"STEPWELL_HOME": str(file.parent.parent), "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"}
    output = project.cli("up", "recipe.yaml", "--prefect-port", free_port(), expect=2)
    assert f"error: {file} was written by a newer Prefect than this one. Upgrade Prefect, or set another" in output
    assert file.read_bytes() == before
    assert "has no table of runs for recipe" in output  # an MLflow that is down is no reason to stop


def test_a_server_rebuilds_a_database_that_was_cut_in_half_but_not_under_another_server(file, tmp_path):
    file.write_bytes(half(file.read_bytes()))
    with server_in(tmp_path) as (api, client):
        assert api.describe().startswith(f"Prefect: embedded. {file} was damaged") and "\n" not in api.describe()
        assert client.post("flows/", json={"name": "new"}).status_code == 201
        assert flows_in(file) == {"new"}

        shutil.rmtree(next(file.parent.glob("damaged-*")))
        file.write_bytes(half(file.read_bytes()))
        with holding_up_lock():  # whose server the next run would use, if that could read its database
            write_servers(Servers(api.url.removesuffix("/api"), auth=api.auth))
            with server_in(tmp_path, named=api.url) as (second, its_client):
                assert f"embedded, as nothing usable answers at {api.url}, from the environment." in second.describe()
                assert f"won't keep this run's page, because {file} is damaged" in second.describe()
                assert its_client.post("flows/", json={"name": "newer"}).status_code == 201
    assert file.exists() and not [*file.parent.glob("damaged-*"), *(tmp_path / "scratch").iterdir()]
