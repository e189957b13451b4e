"""`stepwell up` with its real servers and runner, used through a browser and through their APIs."""

import json
from contextlib import suppress

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from stepwell.flows.prefect_client import using
from stepwell.flows.services.prefect_server import answers
from stepwell.records import views
from tests.inprocess import train
from tests.project import Project, descendants, free_port, mlflow_steps, still_running, wait_until
from tests.up import Up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny_model, prefect_server):
    """The fingerprint of an unbroken run."""
    project = Project(tmp_path_factory.mktemp("clean"), tiny_model)
    with using(prefect_server):
        train(project.recipe(), project.run_dir)
    assert len({commit.fingerprint for commit in project.journal.commits}) == 4
    return project.status()["fingerprint"]


@pytest.fixture(scope="module")
def up(tmp_path_factory, tiny_model):
    up = Up(tmp_path_factory.mktemp("up"), tiny_model)
    up.write("broken")
    up.cli("train", "recipe.yaml", "--run-dir", "run", expect=1)
    up.begin("recipe.yaml")
    yield up
    up.end()


def assert_completed_as(journal, clean):
    assert (views.status(journal)["state"], views.status(journal)["fingerprint"]) == ("completed", clean)
    assert mlflow_steps(journal) == [1, 2, 3, 4] and journal.mlflow_links.numbers() == [1]


def test_start_from_the_form_fail_retry_and_compare_in_mlflow(up, page, clean):
    assert up.prefect in up.greeting and up.mlflow in up.greeting
    page.goto(f"{up.prefect}/deployments/deployment/{up.api('deployments/name/train/recipe')['id']}/run")
    steps = page.get_by_text("Steps to train.").locator("xpath=following::input[1]")
    expect(steps).to_have_value("4")
    steps.fill("0")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_text("0 is less than the minimum of 1").first).to_be_visible()
    assert up.runs_of("recipe") == []
    steps.fill("4")
    page.get_by_role("button", name="Submit").click()
    flow_run = wait_until(lambda: up.runs_of("recipe"), every_s=1)[0]["id"]
    page.goto("about:blank")  # drawing takes a whole core
    up.wait_for_state(flow_run, "Failed")
    journal = up.journal_of(flow_run)
    assert journal.commits.numbers() == [1]

    (up.folder / "broken").unlink()
    page.goto(f"{up.prefect}/runs/flow-run/{flow_run}")
    expect(page.get_by_text("step 1/4: reward")).to_be_visible()
    page.get_by_role("button", name="Retry").first.click()
    with page.expect_response("**/set_state"):
        page.get_by_role("dialog").get_by_role("button", name="Retry").click()
    page.goto("about:blank")
    up.wait_for_state(flow_run, "Completed")
    assert_completed_as(journal, clean)

    artifacts = up.api("artifacts/filter", artifacts={"flow_run_id": {"any_": [flow_run]}, "key": {"exists_": True}})
    data = {artifact["key"]: artifact["data"] for artifact in artifacts}
    assert len(artifacts) == 3 and data["progress"] == 100 and journal.seals[4].shown[0].prompt in data["summary"]
    lines = [log["message"] for log in up.api("logs/filter", logs={"flow_run_id": {"any_": [flow_run]}})]
    assert sum(line.startswith("step ") and "/4: reward" in line for line in lines) == 4
    assert sum("Finished in state" in line for line in lines) <= 2
    assert "step 4/4" in (journal.logs / "driver.log").read_text()

    page.goto(data["mlflow"].partition("(")[2][:-1])
    back = page.get_by_role("link", name="Open this run in Prefect")
    expect(back).to_have_attribute("href", f"{up.prefect}/runs/flow-run/{flow_run}")
    runs = [each.mlflow_links.last().id for each in (journal, up.journal)]
    page.goto(f'{up.mlflow}/#/compare-runs?runs={json.dumps(runs)}&experiments=["1"]')
    expect(page.get_by_text("Comparing 2 Runs").first).to_be_visible()
    page.goto(
        f'{up.mlflow}/#/metric?runs={json.dumps(runs)}&experiments=["1"]&metric="train/reward"&plot_metric_keys=["train/reward"]'
    )
    expect(page.get_by_text("(train/reward)")).to_have_count(2)


@pytest.mark.extended
def test_a_terminal_run_is_retried_and_cancelled_from_the_ui_and_outlasts_an_outage(up, clean):
    earlier = up.status()["prefect"]["flow_run_id"]
    assert [(run["id"], run["state_name"]) for run in up.runs_of("terminal")] == [(earlier, "Failed")]
    (up.folder / "broken").unlink(missing_ok=True)
    hold = up.write("hold")
    driver = up.start("resume", "run")
    up.wait_for_step(2, driver)
    flow_run, processes = up.status()["prefect"]["flow_run_id"], descendants(driver)
    up.set_state(flow_run, "CANCELLING")
    assert "stepwell resume" in driver.communicate()[0]
    up.wait_for_state(flow_run, "Cancelled")
    assert (up.status()["state"], still_running(processes)) == ("stopped", [])

    up.set_state(flow_run, "SCHEDULED")
    up.wait_for_step(3)
    (server,) = up.processes_named("serve prefect")
    server.suspend()
    hold.unlink()
    try:
        wait_until(lambda: up.status()["state"] != "running")
    finally:
        server.kill()
    assert_completed_as(up.journal, clean)
    assert "was started again" in up.process.stdout.readline()


@pytest.mark.extended
def test_a_run_whose_processes_are_all_killed_turns_crashed_and_cancel_frees_the_workers(up):
    (up.folder / "broken").unlink(missing_ok=True)
    up.write("hold")
    wait_until(lambda: answers(f"{up.prefect}/api/health"))
    flow_run = up.api(f"deployments/{up.api('deployments/name/train/recipe')['id']}/create_flow_run")["id"]
    journal = up.journal_of(flow_run)
    wait_until(lambda: 1 in journal.commits)
    (runner,) = up.processes_named("flows.services.runner")
    for process in [runner, *runner.children(recursive=True)]:
        with suppress(psutil.Error):
            process.kill()
    up.wait_for_state(flow_run, "Crashed")

    up.set_state(flow_run, "SCHEDULED")
    wait_until(lambda: 2 in journal.commits)
    workers = [psutil.Process(worker["pid"]) for worker in views.status(journal)["workers"]]
    up.set_state(flow_run, "CANCELLING")
    up.wait_for_state(flow_run, "Cancelled")
    wait_until(lambda: not still_running(workers) and views.status(journal)["state"] == "stopped")
    assert len(workers) == 4 and journal.starts.numbers() == [1, 2]


def test_the_servers_listen_on_loopback_and_refuse_other_pages(up):
    wait_until(lambda: answers(f"{up.prefect}/api/health"))
    sockets = [each for process in up.processes_named("flows.services.serve") for each in process.net_connections()]
    assert {tuple(each.laddr) for each in sockets if each.status == "LISTEN"} == {
        ("127.0.0.1", port) for port in up.ports
    }
    for url in (f"{up.prefect}/api/flow_runs/filter", f"{up.mlflow}/api/2.0/mlflow/experiments/search"):
        assert httpx.post(url, json={"max_results": 1} if "mlflow" in url else {}).status_code == 200
        assert httpx.post(url, json={}, headers={"origin": "http://localhost:8000"}).status_code == 403


def test_what_can_t_be_served_is_refused_with_the_remedy(up, project):
    assert f"already running at {up.prefect}" in up.cli("up", expect=2)
    project.env["STEPWELL_HOME"] = str(project.folder / "home")
    output = project.cli("up", "--prefect-port", free_port(), "--mlflow-port", up.ports[1], expect=2)
    assert f"port {up.ports[1]} of 127.0.0.1: Address already in use. Choose another with --mlflow-port" in output
    assert "STEPWELL_AUTH" in project.cli("up", "--host", "0.0.0.0", expect=2)
    assert "two deployments" in project.cli("up", "quickstart", "quickstart", expect=2)


@pytest.mark.extended
def test_a_schedule_fires_behind_a_password_and_runs_never_compete(tmp_path, tiny_model):
    up = Up(tmp_path, tiny_model)
    up.env["STEPWELL_AUTH"], up.auth = "me:secret", ("me", "secret")
    up.write("hold")
    up.write("minutely.yaml", 'defaults: recipe.yaml\nschedule: {cron: "* * * * *", timezone: Asia/Tokyo}')
    up.begin("minutely.yaml")
    try:
        assert httpx.post(f"{up.prefect}/api/flow_runs/filter").status_code == 401
        assert [httpx.get(up.mlflow, auth=auth).status_code for auth in (None, up.auth)] == [401, 200]
        deployment = up.api("deployments/name/train/minutely")
        assert deployment["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"
        first, second, *_ = wait_until(lambda: len(runs := up.runs_of("minutely")) > 1 and runs, every_s=1)
        journal = up.journal_of(first["id"])
        wait_until(lambda: 1 in journal.commits)
        by_hand = up.api(f"deployments/{deployment['id']}/create_flow_run")["id"]
        up.wait_for_state(second["id"], "Skipped")
        only = {"flow_run_id": {"any_": [by_hand]}}
        wait_until(lambda: "Waiting for another run" in str(up.api("logs/filter", logs=only)), every_s=0.5)
        assert list(up.folder.glob("runs/*")) == [journal.folder]
    finally:
        up.end()
    assert views.status(journal)["state"] == "stopped"
