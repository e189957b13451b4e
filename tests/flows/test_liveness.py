import subprocess
import sys

from prefect import Flow, Task
from prefect.flow_engine import run_flow
from prefect.states import Crashed, Pending, Running

from stepwell.flows.deployments import register, terminal_deployment
from stepwell.flows.liveness import holding_liveness_lock, mark_crashed_runs
from stepwell.flows.train import queued_if_deployed, train


def deployed_run(prefect, state):
    deployment = register(terminal_deployment(train))
    config = {"policy": {"model_name": "any"}, "data": {"train": "ages"}, "env": {"rewards": [{"function": "ages"}]}}
    return prefect.create_flow_run_from_deployment(deployment, parameters={"config": config}, state=state)


def test_a_run_that_has_yet_to_report_its_end_is_not_crashed(prefect):
    flow_run = deployed_run(prefect, Pending())

    def work():
        with queued_if_deployed():
            pass
        mark_crashed_runs()
        return prefect.read_flow_run(flow_run.id).state_name

    flow_run.parameters = {}
    assert run_flow(Flow(work, persist_result=False), flow_run) == "Running"


def test_a_run_is_crashed_once_the_last_of_its_processes_is_gone(prefect):
    """Retry can start the second while the first is still leaving."""
    flow_run = deployed_run(prefect, Running())
    hold = f"from stepwell.flows.liveness import hold_liveness_lock; hold_liveness_lock('{flow_run.id}')"
    code = f"{hold}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == [b"\n", b"\n"]
    for process, state in zip(processes, ["Running", "Crashed"], strict=True):
        process.kill()
        process.communicate()
        mark_crashed_runs()
        assert prefect.read_flow_run(flow_run.id).state_name == state


def test_the_tasks_of_a_run_that_the_runner_found_crashed_are_ended(prefect):
    flow_run = deployed_run(prefect, Crashed())
    with holding_liveness_lock(flow_run.id):
        task_run = prefect.create_task_run(Task(deployed_run), flow_run.id, "0", state=Running())
        prefect.set_task_run_state(task_run.id, Running(), force=True)
        assert prefect.read_task_run(task_run.id).state_name == "Running"
    mark_crashed_runs()
    assert prefect.read_task_run(task_run.id).state_name == "Crashed"
