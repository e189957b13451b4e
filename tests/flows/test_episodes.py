"""Whole runs of an agent, with faults at exact points."""

import json
import os
import signal
from collections import Counter

import pytest

from stepwell.errors import RunFailed
from stepwell.flows.prefect_client import using
from stepwell.records import views
from stepwell.records.fork import ForkPoint
from tests.inprocess import Fault, Runtime, train
from tests.project import Project, descendants, final_state, still_running, wait_until

pytestmark = pytest.mark.usefixtures("prefect")

AGENT = """\
import asyncio, json, random, time, urllib.request
from pathlib import Path

HERE = Path(__file__).parent


async def run(base_url, api_key, messages, seed):
    def post(history):
        time.sleep(random.random() / 50)
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        body = json.dumps({"model": "any", "messages": history}).encode()
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as reply:
            return [*history, json.load(reply)["choices"][0]["message"]]

    async def ask(history, text):
        return await asyncio.to_thread(post, [*history, {"role": "user", "content": text}])

    first = await ask(messages, "Begin.")
    name = f"{seed} {first[-1]['content'].encode().hex()}"
    with (HERE / "started").open("a") as log:
        print(name, file=log)
    histories = await asyncio.gather(ask(first, "Left."), ask(first, "Right."), ask([], "Sub-agent."))
    reward = sum(map(ord, "".join(each[-1]["content"] for each in histories))) % 11 / 10
    while (HERE / "hold").exists() and reward > 0.5:
        await asyncio.sleep(0.02)
    if (HERE / "broken").exists() or ((HERE / "shaky").exists() and reward > 0.5):
        raise ConnectionError("the sandbox is down")
    return reward
"""
SETTINGS = "env.rewards=[environment]", "grpo.max_num_steps=5", "grpo.val_period=3", "grpo.val_at_start=false"
LAG = "grpo.async_grpo.enabled=true", "grpo.async_grpo.lag=2"


def recipe(project, *overrides):
    if not (file := project.folder / "agent.py").exists():
        file.write_text(AGENT)
    return project.recipe(f"env.agent={file}:run", *SETTINGS, *overrides)


def starts(project):
    return Counter((project.folder / "started").read_text().splitlines())


def saved(project, step):
    files = (project.run_dir / f"episodes/train-{step:06d}").glob("saved-*")
    return [
        json.loads(line)["record"]
        for file in files
        for line in file.read_text().splitlines(keepends=True)
        if line[-1] == "\n"
    ]


@pytest.fixture(autouse=True)
def polls_often(monkeypatch):
    monkeypatch.setattr("stepwell.tasks.episodes._POLL_S", 0.05)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, prefect_server):
    project = Project(tmp_path_factory.mktemp("unbroken"), tiny_model)
    with using(prefect_server):
        project.runtime = train(recipe(project, *LAG), project.run_dir)
    assert len({commit.fingerprint for commit in project.journal.commits}) == 5
    return project


def test_an_agent_s_rows_share_their_episode_s_advantage(unbroken):
    assert [seal.sampled_from for seal in unbroken.journal.seals] == [0, 0, 0, 1, 2] and unbroken.status()["exact"]
    rows = list(views.rollouts(unbroken.journal, 1))
    assert [row["episode"] for row in rows] == [episode for episode in range(6) for _ in range(3)]
    assert len({(row["episode"], row["reward"], row["advantage"]) for row in rows}) == 6
    rewards, metrics = [row["reward"] for row in rows[::3]], unbroken.journal.metrics_of(1)
    assert metrics["train/reward"] == pytest.approx(sum(rewards) / 6) and metrics["train/mean_turns"] == 4
    assert sum(sum(row["is_generated"]) for row in rows) == 6 * metrics["train/mean_gen_tokens_per_sample"]
    assert metrics["train/token_mult_prob_error"] < 1.001 and "validation/accuracy" in unbroken.journal.metrics_of(3)
    assert not list(unbroken.run_dir.glob("episodes/*/saved-*"))
    held = [len(result) for _, event, _, result in unbroken.runtime.calls if event == "generator.versions"]
    assert max(held) == 3


def test_kills_of_each_worker_and_the_driver_change_nothing(project, unbroken):
    faults = [
        Fault("generator.check_health", 1),
        Fault("trainer.update", 2, "after"),
        Fault("episode-worker.wait", 3),
        Fault("scorer.score", 3, victim="store"),
        Fault("generator.serve", 4, "after"),
        Fault("trainer.update", 4, victim="driver"),
    ]
    runtime = train(recipe(project, *LAG), project.run_dir, *faults)
    assert runtime.driver_is_dead and all(fault.fired for fault in faults)
    train(recipe(project, *LAG), project.run_dir)
    assert final_state(project.run_dir) == final_state(unbroken.run_dir) and project.status()["exact"]
    assert {each["role"] for each in project.status()["recoveries"]} == {
        "generator",
        "trainer",
        "episode-worker",
        "store",
    }
    assert [each.metrics for each in project.journal.validations] == [
        each.metrics for each in unbroken.journal.validations
    ]


@pytest.mark.slow
@pytest.mark.extended
def test_real_kills_change_nothing_and_leave_no_process_behind(project, unbroken, prefect_server):
    project.use(prefect_server)
    project.write("agent.py", AGENT.replace("random.random() / 50", "random.random()"))
    command = "train", "recipe.yaml", "--run-dir", "run", "env.agent=agent.py:run", *SETTINGS, *LAG
    driver, seen = project.start(*command), []
    for step, role in enumerate(("generator", "episode-worker", "trainer"), 1):
        project.wait_for_step(step, driver)
        seen += descendants(driver)
        os.kill(project.pid_of(role), signal.SIGKILL)
        wait_until(lambda step=step: len(project.status()["recoveries"]) >= step or driver.poll() is not None)
    seen += descendants(driver)
    driver.kill()
    assert driver.wait() == -signal.SIGKILL and project.status()["step"] < 5
    wait_until(lambda: not still_running(seen))
    project.cli(*command)
    assert final_state(project.run_dir) == final_state(unbroken.run_dir) and project.status()["exact"]


def test_a_generator_lost_in_a_validation_leaves_no_episode_waiting_for_its_version(project, unbroken):
    """One place, which an episode of an older version holds. The scorer's retry replaces the generator too."""
    faults = [
        Fault("generator.serve", 4, "after"),
        Fault("scorer.score", 4),
        Fault("scorer.score", 4, victim="generator"),
    ]
    train(recipe(project, *LAG, "env.max_concurrency=1", "recovery.max_attempts=5"), project.run_dir, *faults)
    assert all(fault.fired for fault in faults) and final_state(project.run_dir) == final_state(unbroken.run_dir)


def test_a_fork_rebuilds_the_versions_that_its_batches_are_sampled_from(project, unbroken):
    train(recipe(project, *LAG), project.run_dir, fork=ForkPoint(unbroken.journal, 3))
    assert final_state(project.run_dir) == final_state(unbroken.run_dir)


@pytest.mark.parametrize("victim", ["generator", "episode-worker", "driver", "driver, and the code is edited"])
def test_after_a_kill_only_the_episodes_under_way_run_again(project, unbroken, victim):
    rewards = [row["reward"] for row in views.rollouts(unbroken.journal, 1)][::3]
    held = sum(reward > 0.5 for reward in rewards)

    def kill(runtime):
        wait_until(lambda: len(saved(project, 1)) == 6 - held and starts(project).total() == 6)
        runtime._apply("dies", victim.partition(",")[0])

    def release(runtime):
        (project.folder / "hold").unlink(missing_ok=True)

    settings = recipe(project, "grpo.max_num_steps=1", "grpo.val_at_end=false")
    project.write("hold")
    faults = Fault("episode-worker.wait", 1, kind=kill), Fault("episode-worker.start_draws", 1, kind=release, nth=2)
    if train(settings, project.run_dir, *faults).driver_is_dead:
        project.write("agent.py", AGENT + "\nEDITED = True" * ("edited" in victim))
        train(settings, project.run_dir, runtime=Runtime([Fault("episode-worker.start_draws", 1, kind=release)]))
    again = {"generator": 0, "episode-worker": held, "driver": held}.get(victim, 6)
    assert 0 < held < 6 and starts(project).total() == 6 + again
    assert project.journal.seals[1].digest == unbroken.journal.seals[1].digest


def test_an_agent_that_raises_costs_its_episode_and_if_all_do_the_run_stops_until_that_is_mended(project):
    settings = recipe(project, "grpo.max_num_steps=1", "grpo.val_at_end=false", "recovery.max_attempts=1")
    project.write("broken")
    with pytest.raises(RunFailed, match=r"(?s)all 6 episodes failed.*agent.py.*the sandbox is down"):
        train(settings, project.run_dir)
    (project.folder / "broken").rename(project.folder / "shaky")
    (warning,) = train(settings, project.run_dir).warnings
    rows = list(views.rollouts(project.journal, 1))[::3]
    failed = [row for row in rows if row["ending"] == "error"]
    assert f"{len(failed)} of 6 episodes failed" in warning and "the sandbox is down" in warning
    assert all((row["reward"] is None) == (row["advantage"] is None) == (row in failed) for row in rows)
    assert project.journal.metrics_of(1)["train/episode_failure_rate"] == len(failed) / 6


@pytest.mark.parametrize("lag", [pytest.param(1, marks=pytest.mark.extended), 3])
def test_dynamic_sampling_and_a_reference_model_at_any_lag(project, lag):
    project.write("agent.py", AGENT.replace("% 11 / 10", "% 3 // 2"))
    more = (
        "grpo.use_dynamic_sampling=true",
        "loss_fn.reference_policy_kl_penalty=0.1",
        "policy.train_global_batch_size=3",
    )
    settings = recipe(project, LAG[0], f"grpo.async_grpo.lag={lag}", *more)
    train(settings, project.folder / "unbroken")
    train(settings, project.run_dir, fault := Fault("generator.serve", 3))
    assert fault.fired and final_state(project.run_dir) == final_state(project.folder / "unbroken")
    assert max(seal.metrics["train/prompts"] for seal in project.journal.seals) > 2
    assert len({commit.fingerprint for commit in project.journal.commits}) == 5
