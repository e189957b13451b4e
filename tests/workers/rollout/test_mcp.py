"""Tools from real MCP servers, over both transports."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread

import psutil
import pytest

from stepwell.configs.env import McpServerConfig
from stepwell.configs.loader import load_recipe
from stepwell.errors import BadInput, RewardRaised
from stepwell.workers.rollout.episodes.mcp_tools import McpTools, ServerDied
from tests.optional import require

require("mcp")

SERVER = str(Path(__file__).with_name("mcp_server.py"))
COMMAND = {"command": [sys.executable, SERVER]}
EXAMPLE = Path(__file__).parents[3] / "examples/mcp"


class Running:
    """`McpTools` on a loop in another thread. Each method runs in a task of its own."""

    def __init__(self, startup_s=120, **servers):
        configs = {name: McpServerConfig.model_validate(each) for name, each in servers.items()}
        self.tools = McpTools(configs, startup_s=startup_s)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever)
        self._thread.start()
        try:
            self.submit(self.tools.start()).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.submit(self.tools.close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def submit(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def begin(self, name, timeout_s=None, **arguments):
        return self.submit(self.tools.call(name, arguments, timeout_s))

    def call(self, name, timeout_s=None, **arguments):
        return self.begin(name, timeout_s, **arguments).result()

    def pid(self):
        return int(self.call("whoami").split()[0])


@contextmanager
def serving(folder, port=0):
    with socket.create_server(("127.0.0.1", port), backlog=2048) as listener:
        command = [sys.executable, SERVER, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=folder)
        port = listener.getsockname()[1]
    try:
        yield port
    finally:
        process.kill()
        process.wait()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mcp")


@pytest.fixture(scope="module")
def address(folder):
    with serving(folder) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def by_command(folder):
    with Running(a=COMMAND | {"env": {"GREETING": "hello"}, "cwd": str(folder)}) as running:
        yield running


@pytest.fixture(scope="module")
def by_url(address):
    with Running(a={"url": f"{address}/mcp", "headers": {"X-Greeting": "hello"}}) as running:
        yield running


@pytest.fixture(scope="module")
def by_older_protocol(address):
    with Running(a={"url": f"{address}/old", "headers": {"X-Greeting": "hello"}}) as running:
        yield running


@pytest.fixture(params=["by_url", "by_older_protocol", "by_command"])
def running(request):
    return request.getfixturevalue(request.param)


def test_every_page_of_tools_is_offered_by_name(running):
    functions = {schema["function"]["name"]: schema["function"] for schema in running.tools.schemas}
    names = "block die echo fail meet picture shout structured wait wait_in_a_thread whoami"
    assert " ".join(functions) == names
    assert (functions["echo"]["description"], functions["echo"]["parameters"]["required"]) == (
        "Says it back.",
        ["text"],
    )


def test_results_and_errors_reach_the_model_as_written(running, folder):
    text = ' 你好 "Zürich"\n\u2028🙂 '
    assert running.call("echo", text=text) == text
    assert running.call("structured") == '{"城市": "Zürich"}'
    assert running.call("picture") == "[image: image/png]"
    assert running.call("fail").startswith("Error: ") and running.call("fail").endswith("нет такого")
    assert running.call("nope").startswith("Error: there is no such tool. There are: block, die")
    for bad in (5, "\ud800", float("nan"), json.loads("[" * 300 + "]" * 300)):
        assert running.call("echo", text=bad).startswith("Error: ")
    assert {str(folder), "hello"} <= set(running.call("whoami").split())


@pytest.mark.parametrize("count", [32, pytest.param(1024, marks=pytest.mark.extended)])
def test_calls_run_at_once_and_each_gets_its_own_result(running, count):
    calls = [running.begin("meet", group=f"{id(running)} {count}", number=i, of=count) for i in range(count)]
    assert [call.result() for call in calls] == [str(i) for i in range(count)]


def test_a_slow_call_times_out_and_leaves_the_server_to_the_others(running):
    pid, other = running.pid(), running.begin("wait", seconds=0.2)
    with pytest.raises(TimeoutError):
        running.call("wait", 0.1, seconds=600)
    assert (other.result(), running.pid()) == ("waited", pid)


def test_a_call_that_kills_the_server_costs_no_other_its_result(by_command):
    other, fatal = by_command.begin("wait", seconds=0.3), by_command.begin("die")
    with pytest.raises(ServerDied, match=r"(?s)env\.mcp_servers\.a died in a call of die.*last words.*exit status 3"):
        fatal.result()
    assert (other.result(), by_command.call("echo", text="next")) == ("waited", "next")


def test_a_call_that_waited_behind_a_blocking_one_is_made_again(by_command, monkeypatch):
    monkeypatch.setattr("stepwell.workers.rollout.episodes.mcp_servers.PING_S", 0.2)
    pid, other, blocking = by_command.pid(), by_command.begin("wait", 1, seconds=0.1), by_command.begin("block", 1)
    with pytest.raises(TimeoutError):
        blocking.result()
    assert other.result() == "waited" and is_gone(pid)


@pytest.mark.extended
def test_without_a_time_limit_a_blocking_call_holds_up_no_other_for_good(by_command, monkeypatch):
    monkeypatch.setattr("stepwell.workers.rollout.episodes.mcp_servers.STALL_S", 0.5)
    blocking, others = by_command.begin("block"), [by_command.begin("wait", seconds=0.1) for _ in range(40)]
    assert {other.result() for other in others} == {"waited"}
    assert blocking.cancel()


@pytest.mark.extended
def test_a_server_that_a_cancelled_call_blocks_is_replaced(by_command, tmp_path):
    blocking = by_command.begin("block", note=str(note := tmp_path / "pids"))
    until(lambda: note.exists() and note.read_text())
    blocking.cancel()
    until(lambda: all(is_gone(int(pid)) for pid in note.read_text().split()))
    assert by_command.call("echo", text="next") == "next"


@pytest.mark.extended
def test_threads_that_hang_do_not_pile_up():
    with Running(a=COMMAND) as running:
        pid, other = running.pid(), running.begin("wait", seconds=3)
        for _ in range(4):
            with pytest.raises(TimeoutError):
                running.call("wait_in_a_thread", 0.1)
        assert running.pid() != pid and other.result() == "waited"
        until(lambda: is_gone(pid))


@pytest.mark.parametrize(
    "running",
    ["by_url", *(pytest.param(each, marks=pytest.mark.extended) for each in ("by_older_protocol", "by_command"))],
    indirect=True,
)
def test_a_result_past_the_limit_costs_its_own_call(running):
    assert len(running.call("echo", text="x", times=2**21)) == 2**21
    with pytest.raises(ServerDied, match="limit of 16 MiB"):
        running.call("echo", text="x", times=17 * 2**20)
    assert running.call("echo", text="next") == "next"


def test_the_example_answers_its_own_questions():
    with Running(**load_recipe(EXAMPLE / "recipe.yaml").env.mcp_servers) as running:
        for row in map(json.loads, (EXAMPLE / "questions.jsonl").read_text().splitlines()):
            assert running.call("stock", part=row["question"].split()[-1].rstrip("?")) == row["answer"]


@pytest.mark.extended
def test_what_a_server_prints_goes_to_stderr_within_a_limit(capfd):
    with Running(a=COMMAND) as running:
        assert running.call("shout", mebibytes=200) == "done"
    out, err = capfd.readouterr()
    assert not out and "a banner" in err and "left out" in err and len(err) < 4 * 2**20


@pytest.mark.parametrize("status", [401, 404, 429, 503])
def test_an_http_failure_is_never_a_result(by_url, folder, status):
    (folder / "gateway").write_text(str(status))
    try:
        with pytest.raises(RewardRaised, match=rf"env\.mcp_servers\.a can't be reached: HTTP {status}"):
            by_url.call("echo", text="x")
    finally:
        (folder / "gateway").unlink()
    assert by_url.call("echo", text="back") == "back"


@pytest.mark.extended
@pytest.mark.parametrize("path", ["mcp", "old"])
def test_a_url_that_goes_away_fails_the_step_and_works_again_once_it_is_back(tmp_path, path):
    with ExitStack() as stack:
        with serving(tmp_path) as port:
            running = stack.enter_context(Running(startup_s=8, a={"url": f"http://127.0.0.1:{port}/{path}"}))
            for name in ("die", "whoami"):
                with pytest.raises(RewardRaised, match="can't be reached"):
                    running.call(name)
        with serving(tmp_path, port):
            assert {call.result() for call in [running.begin("echo", text="back") for _ in range(8)]} == {"back"}
            with pytest.raises(RewardRaised, match="stopped answering"):
                running.call("block", 0.1)


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ({"a": {"command": ["no-such-program"]}}, r"a\.command: there is no program"),
        (
            {"a": {"command": ["sh", "-c", "echo broken >&2; exit 2"]}},
            r"a: the server can't be started.*broken.*status 2",
        ),
        ({"a": {"url": "@/elsewhere?token=hidden"}}, r"a: http.*token=\*\*\* can't be reached: Not Found"),
        ({"a": {"url": "@/mcp", "tools": ["ecko"]}}, r"a\.tools: the server has no tool 'ecko'. It has .*'echo'"),
        (
            {"a": {"url": "@/mcp", "tools": ["echo"]}, "b": {"url": "@/mcp"}},
            r"b: env\.mcp_servers\.a has a tool named 'echo'",
        ),
        (
            {"a": {"url": "@/mcp", "headers": {"X": "***"}}},
            r"a: .*again as overrides: env\.mcp_servers\.a\.headers\.X=",
        ),
        ({"a": {"url": "@/mcp", "headers": {"X": "hidden\n"}}}, r"a: .*a header is not valid"),
    ],
)
def test_a_server_that_cannot_be_used_is_refused(address, servers, message):
    servers = json.loads(json.dumps(servers).replace('"@', f'"{address}'))
    with pytest.raises(BadInput, match=rf"(?s)^env\.mcp_servers\.{message}"), Running(**servers):
        pass


def test_tools_can_be_chosen(address):
    with Running(a={"url": f"{address}/mcp", "tools": ["echo"]}) as running:
        assert running.call("die") == "Error: there is no such tool. There are: echo."


@pytest.mark.extended
def test_a_server_that_never_answers_is_refused_and_ended(tmp_path):
    command = ["sh", "-c", "echo $$ > pid; echo starting >&2; exec sleep 600"]
    with (
        pytest.raises(BadInput, match=r"(?s)did not answer within recovery\.deadlines\.startup.*starting"),
        Running(startup_s=2, a={"command": command, "cwd": str(tmp_path)}),
    ):
        pass
    assert is_gone(int((tmp_path / "pid").read_text()))


@pytest.mark.extended
def test_a_command_that_refuses_the_older_handshake_gets_the_newer(tmp_path):
    refusal = json.dumps({"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "no"}})
    script = f"[ -e refused ] && exec \"$@\"; touch refused; read request; echo '{refusal}'; cat > /dev/null"
    with Running(a={"command": ["sh", "-c", script, "sh", *COMMAND["command"]], "cwd": str(tmp_path)}) as running:
        assert running.call("echo", text="new") == "new"


def test_without_the_sdk_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(BadInput, match="`mcp` extra"), Running(a=COMMAND):
        pass


OWNER = """
import asyncio, sys
from stepwell.configs.env import McpServerConfig
from stepwell.workers.rollout.episodes.mcp_tools import McpTools

async def main():
    tools = McpTools({"a": McpServerConfig(command=[sys.executable, sys.argv[1]])}, startup_s=120)
    await tools.start()
    await tools.call("block", {"note": sys.argv[2]})

asyncio.run(main())
"""


def test_a_hung_server_and_its_children_end_when_their_owner_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER, SERVER, note := tmp_path / "pids"]) as owner:
        until(lambda: owner.poll() is not None or (note.exists() and note.read_text()))
        pids = [child.pid for child in psutil.Process(owner.pid).children(recursive=True)]
        owner.kill()
    assert set(map(int, note.read_text().split())) < set(pids)
    until(lambda: all(map(is_gone, pids)))
