"""Async runs with real vLLM in Ray actors."""

import json
import os
import signal

import pytest

from tests.optional import require
from tests.project import Project, descendants, final_state, still_running, wait_until

pytestmark = pytest.mark.slow

TRAIN = ("train", "recipe.yaml", "--run-dir", "run", "policy.generation.backend=vllm", "grpo.async_grpo.enabled=true")


@pytest.mark.extended
def test_killed_workers_and_a_broadcast_leave_an_async_vllm_run_as_it_would_be(
    tmp_path_factory, tiny_model, prefect_server
):
    require("vllm")
    clean, hit = (Project(tmp_path_factory.mktemp(name), tiny_model) for name in ("clean", "hit"))
    for project in (clean, hit):
        project.use(prefect_server)
    clean.cli(*TRAIN, "grpo.max_num_steps=10")
    assert len({commit.fingerprint for commit in clean.journal.commits}) == 10
    assert clean.journal.metrics_of(1)["train/token_mult_prob_error"] <= 1.001

    hit.write("slow")
    driver, seen = hit.start(*TRAIN, "grpo.max_num_steps=10", "policy.generation.weight_sync=collective"), []
    for count, role in enumerate(("generator", "trainer"), 1):
        hit.wait_for_step(hit.journal.commits.last_number() + 3, driver)
        seen += descendants(driver)
        os.kill(hit.pid_of(role), signal.SIGKILL)
        wait_until(lambda count=count: len(hit.status()["recoveries"]) >= count or driver.poll() is not None)
    output = driver.communicate()[0]
    assert driver.returncode == 0, output
    assert final_state(hit.run_dir) == final_state(clean.run_dir) and hit.status()["exact"]
    assert {each["role"] for each in hit.status()["recoveries"]} == {"generator", "trainer"} and not still_running(seen)
    lines = [json.loads(line) for line in hit.cli("metrics", "run", "--json").splitlines()[1:]]
    routes = "".join("d" if line["data_plane/put/bytes"] > 100_000 else "b" for line in lines)
    recovered = {each["step"] for each in hit.status()["recoveries"]}
    # A death that is noticed between two steps needs no data plane: the stream is formed again at once.
    assert len(routes) == 10 and {step for step, route in enumerate(routes, 1) if route == "d"} <= recovered, routes
