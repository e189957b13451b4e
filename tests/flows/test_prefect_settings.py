"""Prefect's own settings choose the server. The user's is a real one, with TLS, a password and a header of its own."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import prefect.context
import pytest
from prefect import Flow, get_client

from stepwell.errors import BadInput
from stepwell.flows.home import Servers, holding_up_lock, write_servers
from stepwell.flows.links import prefect_ui
from stepwell.flows.prefect_client import environment_for, server_answers, short_timeouts, using
from stepwell.flows.services import prefect_server as servers
from stepwell.flows.services.prefect_server import external_server, prefect_api
from stepwell.flows.services.prefect_settings import configured_server
from tests.project import free_port, wait_until
from tests.team_prefect import HEADERS, KEY, TeamPrefect
from tests.up import Up

pytestmark = pytest.mark.slow

OR_OURS = "`PREFECT_API_URL= stepwell ...`"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamPrefect(tmp_path_factory.mktemp("team"), free_port()).running() as team:
        yield team


def write_profiles(folder, active="work", **profiles):
    folder.mkdir(exist_ok=True)
    lines = [f'active = "{active}"']
    for name, settings in profiles.items():
        lines += [f"[profiles.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items() if value)]
    (folder / "profiles.toml").write_text("\n".join(lines))
    return folder / "profiles.toml"


@pytest.fixture
def configure(prefect_server, tmp_path, monkeypatch):
    """Gives this process a profile, as if Prefect had been imported with it. Returns the words for its place."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    monkeypatch.setenv("STEPWELL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(prefect.context, "GLOBAL_SETTINGS_CONTEXT", prefect.context.GLOBAL_SETTINGS_CONTEXT)

    def configure(settings, **others):
        file = write_profiles(tmp_path / "prefect", work=settings, **others)
        del prefect.context.GLOBAL_SETTINGS_CONTEXT  # from which it would take the path of the profiles
        prefect.context.refresh_global_settings_context()
        return f"the profile 'work' of {file}"

    return configure


def assert_used(team, source):
    with prefect_api() as api, using(api), get_client(sync_client=True) as client:
        assert api.describe() == f"Prefect: {team.url}, from {source}"
        assert server_answers() and prefect_ui() == team.ui
        assert team.api("flows/count", flows={"id": {"any_": [str(client.create_flow_from_name("mine"))]}}) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"PREFECT_API_AUTH_STRING": None, "PREFECT_API_KEY": KEY},
        {"PREFECT_API_SSL_CERT_FILE": None, "PREFECT_API_TLS_INSECURE_SKIP_VERIFY": "true"},
    ],
    ids=["password", "key", "unverified"],
)
def test_the_active_profile_is_heeded(team, configure, changes):
    assert_used(team, configure(team.settings | changes))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "PREFECT_API_URL={}"),
        ("prefect.toml", '[api]\nurl = "{}"'),
        ("pyproject.toml", '[tool.prefect]\napi.url = "{}"'),
    ],
)
def test_a_project_s_file_comes_before_the_profile(team, configure, tmp_path, name, text):
    (tmp_path / name).write_text(text.format(team.url))
    configure(team.settings | {"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"})
    assert_used(team, tmp_path / name)


def test_the_environment_chooses_a_profile_or_none(team, configure, monkeypatch):
    monkeypatch.setenv("PREFECT_PROFILE", "other")
    assert_used(team, configure({}, other=team.settings).replace("'work'", "'other'"))
    monkeypatch.setenv("PREFECT_PROFILE", "otter")
    with pytest.raises(BadInput, match=r"no Prefect profile 'otter', which PREFECT_PROFILE names.* other, "):
        configured_server()
    monkeypatch.setenv("PREFECT_API_URL", "")
    assert configured_server() is None


@pytest.mark.parametrize(
    ("changes", "problem", "remedy"),
    [
        ({"PREFECT_API_URL": "http://me:hunter5@127.0.0.1:{dead}/api"}, "no Prefect server answers", "Start the"),
        ({"PREFECT_API_URL": "{ui}"}, "is not the address of a Prefect API", "ends in /api"),
        ({"PREFECT_API_AUTH_STRING": "me:hunter5"}, "refuses the PREFECT_API_AUTH_STRING in the profile", "config set"),
        ({"PREFECT_API_AUTH_STRING": "", "PREFECT_API_KEY": "hunter5"}, "refuses the PREFECT_API_KEY in", "login"),
        ({"PREFECT_API_AUTH_STRING": "", "PREFECT_API_KEY": "hunter5\n"}, "a line break", "PREFECT_API_KEY"),
        ({"PREFECT_API_AUTH_STRING": ""}, "asks for credentials", "PREFECT_API_AUTH_STRING=user:password"),
        ({"PREFECT_CLIENT_CUSTOM_HEADERS": ""}, "status 403", "PREFECT_CLIENT_CUSTOM_HEADERS"),
        ({"PREFECT_API_SSL_CERT_FILE": ""}, "is not trusted: self", "PREFECT_API_SSL_CERT_FILE=FILE"),
        ({"PREFECT_API_SSL_CERT_FILE": "gone.pem"}, "can't read gone.pem", "PREFECT_API_SSL_CERT_FILE in the profile"),
    ],
    ids=["dead", "not the API", "password", "key", "line break", "no password", "header", "certificate", "its file"],
)
def test_a_server_that_can_t_be_used_is_refused_with_the_source_and_the_remedy(
    team, configure, changes, problem, remedy
):
    source = configure(team.settings | {k: v.format(dead=free_port(), ui=team.ui) for k, v in changes.items()})
    with pytest.raises(BadInput) as refusal, prefect_api():
        pass
    message = str(refusal.value)
    assert all(part in message for part in (problem, f"PREFECT_API_URL in {source}.", remedy, OR_OURS)), message
    assert "hunter" not in message


def test_a_server_of_another_major_version_is_refused(team, configure):
    headers = json.dumps(HEADERS | {"X-Claim-Version": "2.20.0"})
    configure(team.settings | {"PREFECT_CLIENT_CUSTOM_HEADERS": headers})
    with pytest.raises(BadInput, match=r"server: 2\.20\.0.* Use a server of Prefect 3"):
        external_server(configured_server())


def test_our_server_gets_nothing_that_was_meant_for_another(prefect_server, configure, monkeypatch):
    headers = json.dumps({"Authorization": "Bearer hunter2", "X-Team": "hunter4", "Host": "team"})
    others = {"PREFECT_API_SSL_CERT_FILE": "gone.pem", "PREFECT_DEFAULT_RESULT_STORAGE_BLOCK": "s3-bucket/team"}
    configure({"PREFECT_API_KEY": KEY, "PREFECT_CLIENT_CUSTOM_HEADERS": headers, **others})
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "elsewhere")
    with using(prefect_server), short_timeouts(), get_client(sync_client=True) as client:
        assert "hunter" not in str(client.hello().request.headers.raw)
        assert Flow(lambda: 7, name="seven", persist_result=False)() == 7
        env = environment_for(prefect_server)
    code = "import prefect; print(prefect.get_client(sync_client=True).hello().request.headers.raw)"
    sent = subprocess.run([sys.executable, "-c", code], env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "Basic" in sent and "hunter" not in sent


def test_a_profile_may_name_the_address_of_up(prefect_server, configure, monkeypatch):
    """`up` is imitated by a real server of ours. Its password is not in the profile."""
    address = prefect_server.url.removesuffix("/api")
    configure({"PREFECT_API_URL": prefect_server.url.replace("127.0.0.1", "localhost")})
    with holding_up_lock():
        write_servers(Servers(address, auth=prefect_server.auth))
        with prefect_api() as api:
            assert (api.describe(), api.auth) == (
                f"Prefect: {address}, the server of `stepwell up`",
                prefect_server.auth,
            )
    with pytest.raises(BadInput, match="asks for credentials"):  # whatever answers there now is the user's own
        external_server(configured_server())

    last, default, asked_for = (free_port() for _ in range(3))
    monkeypatch.setattr(servers, "PREFECT_PORT", default)
    with holding_up_lock():
        write_servers(Servers(f"http://127.0.0.1:{last}"))
    for port in (last, default, asked_for):
        monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{port}/api")
        assert external_server(configured_server(), asked_for) is None


@pytest.mark.parametrize("damage", [b'{"prefect": "http://127.', b'{"prefect": 4}', b"[]", b"\xff"])
def test_a_damaged_record_of_up_counts_as_none_and_is_written_again(configure, tmp_path, damage):
    with holding_up_lock():
        (tmp_path / "home/up/servers.json").write_bytes(damage)
        assert servers.running_servers() == Servers()
        write_servers(Servers(mlflow="http://mlflow"))
        assert servers.running_servers().mlflow == "http://mlflow"


def in_new_process(folder, code):
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_HOME"} | {"HOME": str(folder)}
    code = f"import sys; from stepwell.flows.services.prefect_settings import configured_server; {code}"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_without_settings_our_server_starts_before_prefect_is_imported(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["prefect"]')
    (tmp_path / ".env").write_text("HF_TOKEN=1")
    assert in_new_process(tmp_path, "print(configured_server(), 'prefect' in sys.modules)") == "None False\n"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (".env", "PREFECT_API_URL=http://team/api", "url='http://team/api'"),
        ("pyproject.toml", '[tool.prefect.api]\nurl = "http://team/api"', "url='http://team/api'"),
        ("prefect.toml", "api.request_timeout = 'long'", "BadInput: Prefect refuses its setting"),
        (".prefect/profiles.toml", 'active = "wo', "BadInput: Prefect can't read its settings in {}"),
    ],
)
def test_a_new_process_finds_each_file_and_explains_a_bad_one(tmp_path, name, text, expected):
    (tmp_path / ".prefect").mkdir()
    (tmp_path / name).write_text(text)
    assert expected.format(tmp_path / name) in in_new_process(tmp_path, "print(configured_server())")


@pytest.mark.extended
def test_up_its_runner_and_a_terminal_run_use_the_server_that_prefect_config_set_has_named(team, tmp_path, tiny_model):
    up = Up(tmp_path, tiny_model)
    up.env["PREFECT_HOME"] = str(tmp_path / "prefect")
    command = [sys.executable, "-m", "prefect", "config", "set", *map("=".join, team.settings.items())]
    subprocess.run(command, env=os.environ | up.env, check=True)
    line = f"Prefect: {team.url}, from the profile 'ephemeral' of {tmp_path}/prefect/profiles.toml\n"

    def state_of(flow_run):
        return team.api("flow_runs/filter", flow_runs={"id": {"any_": [flow_run]}})[0]["state"]

    with ExitStack() as stack:
        up.begin("recipe.yaml")
        stack.callback(up.end)
        assert line in up.greeting and f"Prefect  {team.ui}\n" in up.greeting
        output = up.cli("train", "recipe.yaml", "--run-dir", "run", "grpo.max_num_steps=1")
        assert line in output and "hunter" not in output + up.greeting
        link = up.journal.prefect_links.last()
        assert (link.address, state_of(link.id)["name"]) == (team.ui, "Completed")
        wait_until(lambda: team.api("task_runs/count", flow_runs={"id": {"any_": [link.id]}}), every_s=0.5)

        (tmp_path / "train.jsonl").unlink()  # so that the run's process reports at once
        (deployment,) = team.api("deployments/filter", deployments={"name": {"any_": ["recipe"]}})
        flow_run = team.api(f"deployments/{deployment['id']}/create_flow_run")["id"]
        wait_until(lambda: state_of(flow_run)["name"] in ("Failed", "Crashed"), every_s=0.5)
        assert "train.jsonl" in state_of(flow_run)["message"]
    assert not (tmp_path / "home/prefect/prefect.db").exists()
