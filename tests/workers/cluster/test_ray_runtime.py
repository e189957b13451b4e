"""What the fleet relies on in a worker's actor, on real Ray."""

import signal
import time
from contextlib import closing

import psutil
import pytest

from stepwell.configs.loader import load_recipe
from stepwell.workers.cluster.ray_cluster import RayCluster
from tests.project import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    recipe = load_recipe("quickstart")
    with RayCluster(recipe.cluster) as cluster:
        cluster.connect()
        from stepwell.workers.cluster.ray_runtime import RayRuntime

        with closing(RayRuntime(tmp_path_factory.mktemp("logs"), recipe, {"trainer": 1}, is_private=True)) as runtime:
            yield runtime


@pytest.fixture
def actor(runtime):
    actor = runtime.spawn("trainer", 0)
    yield actor
    actor.kill(by_force=True)


def result_of(actor, method, *args):
    outcome = actor.outcome(actor.submit(method, *args))
    assert outcome.error is None
    return outcome.result


def test_calls_run_on_the_main_thread_where_user_code_can_set_a_signal_handler(actor):
    assert result_of(actor, "run", "threading:get_native_id") == result_of(actor, "ping")
    result_of(actor, "run", "signal:signal", signal.SIGALRM, signal.SIG_DFL)


@pytest.mark.extended
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_fork_server_takes_no_worker_along_and_is_started_again(runtime, actor, number):
    server = psutil.Process(result_of(actor, "ping")).parent()
    head = server.parent()
    server.send_signal(number)
    (again,) = wait_until(lambda: [p for p in head.children() if p != server and "fork_server" in str(p.cmdline())])
    wait_until(lambda: again.net_connections("unix"))
    assert psutil.Process(result_of(runtime.spawn("trainer", 0), "ping")).parent() == again
    assert result_of(actor, "ping")


def test_calls_run_one_at_a_time_and_in_order(actor):
    calls = [actor.submit("run", *call) for call in (["time:monotonic"], ["time:sleep", 0.5], ["time:monotonic"])]
    before, _, after = (actor.outcome(call).result for call in calls)
    assert after - before >= 0.5


def test_a_worker_that_is_busy_starting_beats_and_a_frozen_one_does_not_and_can_be_ended(actor):
    process = psutil.Process(result_of(actor, "ping"))
    starting = actor.submit("start", "time:sleep", 600)
    for _ in range(3):
        beat = actor.heartbeat()
        wait_until(lambda beat=beat: actor.heartbeat() not in (None, beat))
    assert not starting.done()

    process.suspend()
    time.sleep(1)  # for a beat that was on its way
    beat = actor.heartbeat()
    time.sleep(2)
    assert actor.heartbeat() == beat

    actor.kill(by_force=True)
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
