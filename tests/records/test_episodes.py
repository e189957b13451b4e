"""Episodes in the run folder, in `stepwell rollouts` and in MLflow, from traces that are written here."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from stepwell.cli.main import main
from stepwell.configs.operations import CheckpointingConfig
from stepwell.flows.home import tracking_server
from stepwell.records import views
from stepwell.records.batches import Batch, Batches
from stepwell.records.checkpoints import prune
from stepwell.records.episode_traces import EpisodeTrace, Span, episodes_folder, read_traces, write_traces
from stepwell.records.fork import ForkPoint
from stepwell.records.identity import last_start
from stepwell.records.journal import Journal, encode_record
from stepwell.records.repair import repair
from stepwell.records.schema import Header, ShownSample
from stepwell.records.tracking.mirror import Mirror
from stepwell.records.tracking.spans import MAX_CHARACTERS, MAX_SPANS
from stepwell.records.tracking.traces import log_traces
from tests.records.test_journal import take_step

RELEASED = Path(__file__).with_name("format-1")
STARTED = 1_790_000_000
MARKUP = "![x](x.png) <img src='y.png'> ``` **bold** \x1b[2J\n0.00 s: reply"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}


def reply(start_s, new, content, **more):
    output, tokens = {"role": "assistant", "content": content, **more}, {"prompt": 20, "completion": 5, "computed": 8}
    return Span(kind="reply", name="reply", start_s=start_s, seconds=0.25, input=new, output=output, tokens=tokens)


def tool(start_s, result, **more):
    return Span(kind="tool", name="add", start_s=start_s, seconds=1.5, input={"a": 1, "b": 2}, output=result, **more)


def trace(episode, group, rows, spans, ending="done", detail=""):
    facts = {"started": STARTED, "seconds": 4.5, "ending": ending, "detail": detail}
    return EpisodeTrace(episode=episode, group=group, rows=rows, spans=spans, **facts)


ASKS = reply(0, [{"role": "user", "content": "1 + 2?"}], "", tool_calls=[CALL])
TRACES = [
    trace(0, 0, 2, [ASKS, tool(0.25, MARKUP), reply(2, [{"role": "tool", "content": MARKUP}], "三")]),
    trace(1, 0, 1, [ASKS, tool(0.25, MARKUP, is_error=True)], "timeout", f"{MARKUP}\nTimeoutError: add hung"),
    trace(2, 0, 0, [], "error", "Traceback:\nKeyError: 'model'"),
    trace(3, 1, 1, [reply(0, [{"role": "user", "content": "dropped"}], "4")]),
]
SHOWN = [
    ShownSample(prompt="1 + 2?", completion="三", answer="3", reward=r, advantage=r, finish_reason="stop", episode=e)
    for e, r in ((0, 1), (0, 1), (1, None))
]


def with_episodes(folder):
    """A released run, with a batch of episodes in place of its own."""
    journal, ids = Journal(shutil.copytree(RELEASED, folder)), np.array([1, 2], np.int32)
    columns = {
        "row": [{"answer": "3"}],
        "prompt": ["1 + 2?", "Summary", "1 + 2?"],
        "prompt_ids": [ids] * 3,
        "completion": ["first", "三", ""],
        "completion_ids": [ids] * 3,
        "is_generated": [ids > 0] * 3,
        "turns": [[{"role": "assistant", "content": text}] for text in ("first", "三", "")],
    }
    tags = {"episode": [0, 0, 1], "group": [0] * 3, "ending": ["done", "done", "timeout"], "reward": [1.0, 1.0, None]}
    tags |= {"advantage": [0.5, 0.5, None], "finish_reason": ["stop"] * 3}
    digest = Batches(folder).write(1, Batch([columns], [(0, 0), (0, 1), (0, 2)], [2] * 3, [2] * 3, tags))
    for series, changes in (
        (journal.seals, {"digest": digest, "shown": SHOWN}),
        (journal.validations, {"shown": SHOWN}),
    ):
        series.file(1).write_bytes(encode_record(series[1].model_copy(update=changes)))
    (start := last_start(journal)).recipe["logger"]["mlflow"]["trace_period"] = 1
    journal.starts.file(1).write_bytes(encode_record(start))
    write_traces(episodes_folder(folder, "train", 1), 0, TRACES[:3])
    write_traces(episodes_folder(folder, "train", 1), 1, TRACES[3:])
    write_traces(episodes_folder(folder, "validation", 1), 0, [trace(0, 0, 1, [ASKS], "max_turns")])
    return journal


@pytest.fixture
def journal(tmp_path):
    return with_episodes(tmp_path / "run")


@pytest.fixture
def show(journal, capsys):
    def show(episode=None, *, as_json=False, folder=journal.folder, status=0):
        options = ["--json"] * as_json + [f"--episode={episode}"] * (episode is not None)
        assert main(["rollouts", str(folder), "--step=1", *options]) == status
        return capsys.readouterr()

    return show


def test_json_has_a_line_per_trained_row_with_its_episode_s_calls(show):
    rows = [json.loads(line) for line in show(as_json=True).out.splitlines()]
    assert [(row["episode"], row["prompt"], row["ending"], row["seconds"]) for row in rows] == [
        (0, "1 + 2?", "done", 4.5),
        (0, "Summary", "done", 4.5),
        (1, "1 + 2?", "timeout", 4.5),
    ]
    call = {"name": "add", "arguments": {"a": 1, "b": 2}, "result": MARKUP, "start_s": 0.25, "seconds": 1.5}
    assert rows[2]["tool_calls"] == [call | {"is_error": True}] and rows[2]["detail"].endswith("add hung")
    assert [(each["kind"], each["start_s"]) for each in rows[0]["timings"]] == [
        ("reply", 0),
        ("tool", 0.25),
        ("reply", 2),
    ]
    assert [json.loads(line) for line in show(0, as_json=True).out.splitlines()] == rows[:2]


def test_the_overview_has_every_episode_also_those_without_rows(show):
    lines = [" ".join(line.split()) for line in show().out.splitlines()]
    assert lines[:6] == [
        "Group 0: 1 + 2?",
        "Answer: 3",
        "episode reward advantage rows turns tool calls seconds ending last words",
        "0 1 0.5 2 2 1 4.5 done 三",
        "1 1 1 1 4.5 timeout TimeoutError: add hung",
        "2 0 0 0 4.5 error KeyError: 'model'",
    ]
    assert lines[7] == "Group 1, which is not in the batch" and lines[9] == "3 0 1 0 4.5 done 4"


def test_a_transcript_has_each_call_with_its_result_and_time_and_text_stays_text(show):
    text = show(1).out
    assert [line for line in text.splitlines()[2:] if line[:1].strip()] == [
        "0.00 s: reply (took 0.25 s, 20 prompt tokens, 5 completion tokens, 8 computed tokens)",
        "0.25 s: tool add (took 1.50 s, failed)",
        "4.50 s: ended with timeout",
    ]
    assert '    calls add({"a": 1, "b": 2})' in text and "[result]\n    ![x]" in text and "add hung" in text
    assert "\x1b" not in text and "\\x1b[2J" in text
    assert "--episode: step 1 has no episode 9. `stepwell rollouts" in show(9, status=2).err


def test_a_released_batch_has_an_episode_per_reply(show):
    assert [row["episode"] for row in views.rollouts(Journal(RELEASED), 1)] == list(range(6))
    assert show(folder=RELEASED).out.splitlines()[2].split() == ["reward", "advantage", "finish_reason", "completion"]
    output = show(5, folder=RELEASED)
    assert "[prompt]" in output.out and "[assistant]" in output.out and not output.err


@pytest.mark.parametrize("damage", [None, b"\xff\x00{", b"[]\n7\n{}\n", b'{"episode": 0, "spans": 3}\n'])
def test_a_missing_or_damaged_trace_costs_only_the_details(journal, show, damage):
    file = episodes_folder(journal.folder, "train", 1) / "traces-000000.jsonl"
    last_two = file.read_bytes().split(b"\n", 1)[1]
    file.unlink() if damage is None else file.write_bytes(damage + b"\n" + last_two)
    first, _, last = views.rollouts(journal, 1)
    assert (first["reward"], first["ending"], first["tool_calls"]) == (1, "done", None)
    assert last["seconds"] == (damage and 4.5)
    assert "0 1 0.5 2 done 三" in " ".join(show().out.split())
    output = show(0)
    assert "Row 2 of 2\n  [prompt]\n    Summary" in output.out and "missing or damaged" in output.err


def test_any_text_and_number_can_be_traced(tmp_path):
    write_traces(tmp_path, 0, [trace(0, 0, 1, [tool(0, ["a\ud800\u2028b", float("nan")])], detail="\udc80")])
    assert read_traces(tmp_path)[0].spans[0].output == ["a?\u2028b", "NaN"]


def test_traces_are_pruned_with_their_batches(tmp_path):
    journal = Journal(tmp_path)
    for step in range(1, 6):
        take_step(journal, step)
        write_traces(episodes_folder(tmp_path, "train", step), 0, TRACES)
        write_traces(episodes_folder(tmp_path, "validation", step - 1), 0, TRACES)
    prune(journal, CheckpointingConfig())
    assert len(list(tmp_path.glob("episodes/*"))) == 10
    prune(journal, CheckpointingConfig(keep_last_batches=0))
    assert [seal.step for seal in journal.seals if Batches(tmp_path).has(seal)] == [4, 5]
    left = sorted(folder.name for folder in tmp_path.glob("episodes/*"))
    assert left == ["train-000004", "train-000005", "validation-000004"]


def test_a_fork_takes_the_traces_of_its_steps_and_no_saved_episode(journal, tmp_path):
    write_traces(episodes_folder(journal.folder, "train", 2), 0, TRACES)
    (episodes_folder(journal.folder, "train", 1) / "saved-0.jsonl").write_text("left by a crash")
    fork, child, inputs = ForkPoint(journal, 1), Journal(tmp_path / "child"), last_start(journal).inputs
    child.write_header(Header(run_id="child", parent=fork.parent(inputs)))
    fork.copy_to(child, inputs, 0)
    assert list(views.rollouts(child, 1)) == list(views.rollouts(journal, 1))
    copied = sorted(f"{file.parent.name}/{file.name[:6]}" for file in child.folder.glob("episodes/*/*"))
    assert copied == ["train-000001/traces", "train-000001/traces", "validation-000001/traces"]
    assert fork.was_being_copied_to(child)
    (folder := episodes_folder(child.folder, "train", 2)).mkdir()
    (folder / "saved-0.jsonl").write_text("the child's own work")
    assert not fork.was_being_copied_to(child)


def test_saved_episodes_are_work_and_half_written_traces_are_not(tmp_path):
    journal, folder = Journal(tmp_path), episodes_folder(tmp_path, "train", 1)
    folder.mkdir(parents=True)
    (folder / ".partial-1").touch()
    assert not journal.has_work()
    (folder / "saved-0.jsonl").write_text("an episode")
    journal.remove_partials()
    assert journal.has_work() and [file.name for file in folder.iterdir()] == ["saved-0.jsonl"]


def test_a_batch_that_must_be_generated_again_leaves_no_traces_behind(journal):
    take_step(journal, 2)
    journal.commits.file(2).unlink()
    journal.copies.file.unlink()
    write_traces(folder := episodes_folder(journal.folder, "train", 2), 4, TRACES)
    Batches(journal.folder).file(2, journal.seals[2].digest).unlink()
    repair(journal, None, lambda text: None)
    assert 2 not in journal.seals and not read_traces(folder)
    assert any(journal.damaged.glob("*traces-000004.jsonl"))


@pytest.fixture(scope="module")
def mlflow_client():
    return tracking_server().connect()


@pytest.fixture
def run(mlflow_client, request):
    return mlflow_client.create_run(tracking_server().experiment_id(mlflow_client, request.node.name))


def traces_of(client, run):
    return {
        each.info.tags["mlflow.traceName"]: each for each in client.search_traces(locations=[run.info.experiment_id])
    }


def test_an_episode_is_one_mlflow_trace_with_a_span_for_each_call_however_often_it_is_logged(
    journal, mlflow_client, run
):
    for _ in range(2):
        Mirror(mlflow_client, run, journal).log_traces()
    traces = traces_of(mlflow_client, run)
    assert len(mlflow_client.search_traces(locations=[run.info.experiment_id])) == len(journal.validations[0].shown) + 4
    done, failed = (traces[f"rollouts 1, episode {number}"] for number in (0, 1))
    root, *children = spans = sorted(done.data.spans, key=lambda span: (bool(span.parent_id), span.start_time_ns))
    assert [span.span_type for span in spans] == ["AGENT", "CHAT_MODEL", "TOOL", "CHAT_MODEL"]
    assert {span.parent_id for span in children} == {root.span_id}
    times = [time / 1e9 - STARTED for span in spans for time in (span.start_time_ns, span.end_time_ns)]
    assert times == pytest.approx([0, 4.5, 0, 0.25, 0.25, 1.75, 2, 2.25], abs=1e-3)
    assert (done.info.request_time, done.info.execution_duration, done.info.state) == (STARTED * 1000, 4500, "OK")
    assert done.info.token_usage == {"input_tokens": 40, "output_tokens": 10, "total_tokens": 50}
    assert {each.name: each.value for each in done.info.assessments} == {"step": 1, "reward": 1, "ending": "done"}
    assert children[0].outputs["messages"][0]["content"] == '```text\ncalls add({"a": 1, "b": 2})\n```'
    assert children[1].outputs["result"] == children[2].inputs["messages"][0]["content"] == f"````text\n{MARKUP}\n````"
    assert (failed.info.state, failed.info.tags["ending"]) == ("ERROR", "timeout")
    assert {span.span_type for span in failed.data.spans if span.status.status_code == "ERROR"} == {"AGENT", "TOOL"}
    assert traces["validation 1, episode 0"].info.tags["ending"] == "max_turns"
    assert [span.span_type for span in traces["validation 1, episode 1"].data.spans] == ["AGENT"]  # it has no trace


def test_what_a_driver_killed_in_an_upload_has_staged_is_cleared_by_the_next(journal, mlflow_client, run, monkeypatch):
    cleared = {}

    def clear_instead(run_id, file, folder=None):
        journal.remove_partials()
        cleared[folder, Path(file).suffix] = not Path(file).exists()

    monkeypatch.setattr(mlflow_client, "log_artifact", clear_instead)
    Mirror(mlflow_client, run, journal).log_small_files()
    del cleared[None, ".yaml"]  # the recipe is logged from where it lies
    assert cleared == {("rollouts", ".json"): True, ("validation", ".json"): True, (None, ".png"): True}


def test_an_mlflow_trace_has_a_bounded_size(mlflow_client, run):
    long = "x" * 3 * MAX_CHARACTERS
    spans = [reply(0, [{"role": "user", "content": long}] * 50, long), *(tool(i, long) for i in range(1, 500))]
    log_traces(mlflow_client.tracking_uri, run, "rollouts", 1, STARTED, SHOWN[:1], {0: trace(0, 0, 1, spans)})
    (logged,) = traces_of(mlflow_client, run).values()
    assert len(logged.data.spans) == MAX_SPANS + 1 and logged.info.tags["spans_left_out"] == str(500 - MAX_SPANS)
    assert max(span.start_time_ns for span in logged.data.spans) / 1e9 == pytest.approx(STARTED + 499, abs=1e-3)
    sizes = [len(json.dumps(side)) for span in logged.data.spans for side in (span.inputs, span.outputs)]
    assert max(sizes) < 1.2 * MAX_CHARACTERS
