"""A project with `stepwell up` running beside it."""

from contextlib import suppress

import httpx
import psutil

from stepwell.records.journal import Journal
from tests.project import Project, descendants, free_port, still_running, wait_until

# A step makes 6 calls and a validation 2. After one of each it fails, or waits, for as long as a file exists.
REWARDS = """
import time
from pathlib import Path

HERE, calls = Path(__file__).parent, 0


def score(completion_ids):
    global calls
    calls += 1
    while calls > 8 and (HERE / "hold").exists():
        time.sleep(0.05)
    if calls > 8 and (HERE / "broken").exists():
        raise ConnectionError("the grader is down")
    return sum(completion_ids) % 11 / 10
"""


class Up(Project):
    def __init__(self, folder, model):
        super().__init__(folder, model)
        self.write("rewards.py", REWARDS)
        self.env = {"STEPWELL_HOME": str(folder / "home")}
        self.ports = free_port(), free_port()
        self.prefect, self.mlflow = (f"http://127.0.0.1:{port}" for port in self.ports)
        self.auth = None

    def begin(self, *recipes):
        self.process = self.start("up", *recipes, "--prefect-port", self.ports[0], "--mlflow-port", self.ports[1])
        self.greeting = ""
        while "Ctrl-C" not in self.greeting:
            self.greeting += (line := self.process.stdout.readline())
            assert line, self.greeting

    def end(self):
        processes = descendants(self.process)
        self.process.terminate()
        output = self.process.communicate()[0]
        assert (self.process.returncode, still_running(processes)) == (0, []), output

    def api(self, path, **body):
        method = "POST" if body or path.endswith(("filter", "create_flow_run")) else "GET"
        for _ in range(10):  # 503 is how the server says that its database is busy
            response = httpx.request(method, f"{self.prefect}/api/{path}", json=body, auth=self.auth, timeout=60)
            if response.status_code != 503:
                break
        return response.raise_for_status().json()

    def runs_of(self, deployment):
        return self.api(
            "flow_runs/filter", deployments={"name": {"any_": [deployment]}}, sort="EXPECTED_START_TIME_ASC"
        )

    def deployment(self, name):
        return self.api(f"deployments/name/train/{name}")

    def logs_of(self, flow_run_id, ending):
        """Once an entry that holds `ending` has arrived."""

        def logs():
            found = self.api("logs/filter", logs={"flow_run_id": {"any_": [flow_run_id]}})
            return any(ending in log["message"] for log in found) and found

        return wait_until(logs, every_s=0.5)

    def assert_ends_quietly(self, flow_run_id, ending):
        logs = self.logs_of(flow_run_id, ending)
        assert ending in logs[-1]["message"] and [log for log in logs if log["level"] >= 40] == []

    def wait_for_state(self, flow_run_id, *names):
        def state():
            with suppress(httpx.HTTPError):
                return self.api(f"flow_runs/{flow_run_id}")["state_name"]

        wait_until(lambda: state() in (*names, "Completed", "Failed", "Crashed", "Cancelled"), every_s=0.5)
        assert state() in names

    def set_state(self, flow_run_id, kind):
        """What the UI's Retry and Cancel buttons send."""
        self.api(f"flow_runs/{flow_run_id}/set_state", state={"type": kind}, force=True)

    def journal_of(self, flow_run_id):
        return Journal(wait_until(lambda: next(self.folder.glob(f"runs/*-{flow_run_id[-6:]}"), None)))

    def processes_named(self, word):
        found = []
        for process in descendants(self.process):
            with suppress(psutil.Error):
                found += [process] if word in " ".join(process.cmdline()[3:5]) else []
        return found

    def flow_run_processes(self):
        (runner,) = self.processes_named("flows.up.runner")
        return still_running(runner.children())
