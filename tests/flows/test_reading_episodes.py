"""The traces that a real run of an agent leaves, as the reports read them."""

import pytest

from stepwell.cli.rollouts import overview, transcript
from stepwell.records.fork import ForkPoint
from stepwell.records.rollouts import episodes
from tests.flows.test_episodes import recipe
from tests.inprocess import train
from tests.project import final_state, mlflow_of

pytestmark = [pytest.mark.usefixtures("prefect"), pytest.mark.extended]

LAG_3 = "grpo.async_grpo={enabled: true, lag: 3}", "checkpointing={save_period: 1, keep_top_k: 1, keep_last_batches: 0}"


def test_an_agent_s_episodes_can_be_read_in_the_terminal_and_in_mlflow_and_are_pruned_and_forked(project):
    settings = recipe(project, *LAG_3, "grpo.max_num_steps=6", "logger.mlflow.trace_period=10")
    train(settings, project.run_dir)
    found = episodes(project.journal, 6)
    assert [(each.number, len(each.rows), each.ending) for each in found] == [(n, 3, "done") for n in range(6)]
    assert "\n".join(overview(found)).count(" done ") == 6
    text = "\n".join(transcript(found[0]))
    assert next(overview(found)).startswith("Group 0: What is")
    assert text.count(" s: reply (") == 4 and all(f"[user]\n    {word}" in text for word in ("Left.", "Sub-agent."))
    client, run_id = mlflow_of(project.journal)
    traces = client.search_traces(locations=[client.get_run(run_id).info.experiment_id], run_id=run_id)
    last = [each for each in traces if each.info.tags["step"] == "6"]
    assert {each.info.tags["mlflow.traceName"].split()[0] for each in last} == {"rollouts", "validation"}
    assert all(len(each.data.spans) == 5 and each.info.token_usage["output_tokens"] for each in last)
    assert not (project.run_dir / "episodes/train-000001").exists() and not any(project.run_dir.rglob("saved-*"))
    train(
        recipe(project, *LAG_3, "grpo.max_num_steps=7"),
        fork := project.folder / "fork",
        fork=ForkPoint(project.journal, 6),
    )
    train(recipe(project, *LAG_3, "grpo.max_num_steps=7"), project.run_dir)
    assert final_state(fork) == final_state(project.run_dir)
