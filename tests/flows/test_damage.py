"""A run folder whose files were cut in half, deleted or moved from outside."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
from safetensors.torch import load_file

from stepwell.cli.main import main
from stepwell.configs.loader import override_recipe
from stepwell.environments.datasets import copy_datasets, describe_copies
from stepwell.errors import BadInput, RunFailed
from stepwell.flows.claim import claim_folder, open_for_reading
from stepwell.flows.prefect_client import using
from stepwell.records import views
from stepwell.records.exports import damaged_export
from stepwell.records.fork import ForkPoint
from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal
from stepwell.workers.actors.rebuild import export_step
from tests.inprocess import DriverKilled, Fault, Runtime, train
from tests.project import Project, final_state, snapshot
from tests.workers.training.support import fingerprint_of

pytestmark = pytest.mark.usefixtures("prefect")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model, prefect_server):
    """`finished` has four steps. `killed` has three, a checkpoint of the second, a recovery and the fourth batch."""
    project = Project(tmp_path_factory.mktemp("runs"), tiny_model)
    faults = Fault("scorer.score", 1), Fault("journal.seals", 4, "after", victim="driver")
    with using(prefect_server):
        train(project.recipe(), project.folder / "finished")
        train(project.recipe(), project.folder / "killed", *faults)
    assert all(fault.fired for fault in faults)
    assert len({commit.fingerprint for commit in Journal(project.folder / "finished").commits}) == 4
    return project


@pytest.fixture
def copy_of(runs, tmp_path):
    def copy(name, *, with_copies=True):
        """Without copies of its records, it is as the first release wrote it."""
        journal = Journal(shutil.copytree(runs.folder / name, tmp_path / "copy"))
        if not with_copies:
            journal.copies.file.unlink()
        return journal

    return copy


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def resume(journal, *overrides):
    """As the command does."""
    runtime = Runtime([])
    recipe = override_recipe(recipe_of(last_start(open_for_reading(journal.folder, runtime))), overrides)
    return train(recipe, journal.folder, runtime=runtime, resuming=True)


def work_in(folder):
    kept = ("batches", "checkpoints", "commits", "seals")
    return {path: each for path, each in snapshot(folder).items() if each and set(kept) & set(path.parts)}


@pytest.mark.parametrize("damage", [cut, os.unlink])
def test_any_one_record_is_rebuilt_byte_for_byte_with_a_line_that_says_so(copy_of, damage):
    journal = copy_of("finished")
    records = journal.record_files()
    assert len({name.split("/")[-2] for name in records if "/" in name}) == 8
    for file in records.values():
        before, runtime = file.read_bytes(), Runtime([])
        damage(file)
        open_for_reading(journal.folder, runtime)
        assert file.read_bytes() == before
        assert len(runtime.warnings) == 1 and f"{file} was" in runtime.warnings[0]


def test_reports_read_past_damaged_records_and_change_nothing(copy_of, capsys):
    journal = copy_of("killed")
    expected = views.status(journal), list(views.metrics(journal)), list(views.rollouts(journal, 1))
    for file in journal.record_files().values():
        cut(file)
    before, journal = snapshot(journal.folder), Journal.existing(journal.folder)
    assert (views.status(journal), list(views.metrics(journal)), list(views.rollouts(journal, 1))) == expected
    assert snapshot(journal.folder) == before
    journal.copies.file.unlink()
    assert main(["status", str(journal.folder), "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["recoveries"] == [] and "recoveries/000001.json is damaged" in output.err


@pytest.mark.parametrize(
    ("damage", "names", "batches_drawn"),
    [
        (os.unlink, ["journal/starts/000001.json"], 0),
        (cut, ["run.json", "journal/mlflow/000001.json", "journal/recoveries/000001.json"], 0),
        (cut, ["journal/starts/000001.json", "journal/conditions/000001.json", "journal/commits/000003.json"], 0),
        (cut, ["journal/validations/000002.json", "journal/seals/000004.json"], 1),
    ],
)
def test_a_run_with_no_copies_rebuilds_what_it_can_and_ends_as_it_would(runs, copy_of, damage, names, batches_drawn):
    journal = copy_of("killed", with_copies=False)
    for name in names:
        damage(journal.folder / name)
    runtime = resume(journal)
    assert all(any(name in line for line in runtime.warnings) for name in names), runtime.warnings
    assert final_state(journal.folder) == final_state(runs.folder / "finished")
    assert runtime.count("scorer.write_batch") == batches_drawn
    assert views.status(journal)["exact"] == ("conditions" not in str(names))
    assert {name for name, _ in journal.copies} >= journal.record_files().keys()


def test_a_damaged_batch_that_was_not_trained_on_and_damaged_data_are_made_again(runs, copy_of):
    journal = copy_of("killed")
    cut(next(journal.folder.glob("batches/000004-*")))
    cut(journal.data / "train.jsonl")
    runtime = resume(journal)
    assert "generated again" in runtime.warnings[0] and "rebuilt from its source" in runtime.warnings[1]
    assert final_state(journal.folder) == final_state(runs.folder / "finished")


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (["journal/starts", "recipe.yaml"], r"starts/000001\.json is missing.* All 3 steps can be saved"),
        (["journal"], r"seals/000002\.json is missing.* saved is 0\. Restore"),
        (["run.json", "journal/starts"], r"is not empty, and holds no stepwell run"),
    ],
)
def test_the_first_command_deletes_nothing_from_a_run_that_lost_its_start(runs, copy_of, lost, message):
    journal = copy_of("killed", with_copies=False)
    subprocess.run(["rm", "-r", *lost], cwd=journal.folder, check=True)
    before = work_in(journal.folder)
    with pytest.raises((RunFailed, BadInput), match=message):
        train(runs.recipe(), journal.folder)
    with pytest.raises((RunFailed, BadInput)):
        train(runs.recipe(), journal.folder, fork=ForkPoint(Journal(runs.folder / "finished"), 3))
    assert before and work_in(journal.folder) == before


@pytest.mark.parametrize("recipe_file", ["as written", "edited", "cut"])
def test_a_later_start_is_rebuilt_with_the_run_s_own_settings(runs, copy_of, recipe_file):
    journal = copy_of("killed", with_copies=False)
    cut(shutil.copy(journal.starts.file(1), journal.starts.file(2)))
    if recipe_file == "edited":
        journal.recipe_file.write_text(json.dumps(runs.recipe("grpo.seed=99").public()))
    elif recipe_file == "cut":
        cut(journal.recipe_file)
    open_for_reading(journal.folder, runtime := Runtime([]))
    assert ("from recipe.yaml" in runtime.warnings[0]) == (recipe_file == "as written")
    assert journal.starts[2].recipe == journal.starts[1].recipe


def test_a_seal_that_was_taken_back_is_not_restored_from_its_copy(copy_of):
    journal = copy_of("killed")
    cut(next(journal.folder.glob("batches/000004-*")))
    for _ in range(2):
        open_for_reading(journal.folder, runtime := Runtime([]))
    assert runtime.warnings == [] and journal.seals.numbers() == [1, 2, 3] and views.left_out(journal) == []


@pytest.mark.parametrize("with_copies", [True, False])
def test_status_says_that_a_record_was_deleted(copy_of, capsys, with_copies):
    journal = copy_of("finished", with_copies=with_copies)
    journal.commits.file(4).unlink()
    assert main(["status", str(journal.folder)]) == 0
    assert "commits/000004.json is missing" in capsys.readouterr().err


def test_a_fork_of_a_copy_that_went_its_own_way_does_not_take_the_original_s_fork(runs, copy_of, project):
    journal = copy_of("finished")
    commit = journal.commits[3].model_copy(update={"fingerprint": "other"})
    journal.commits.file(3).unlink()
    journal.commits.write(3, commit)
    train(runs.recipe(), project.run_dir, fork=ForkPoint(Journal(runs.folder / "finished"), 3))
    with pytest.raises(BadInput, match="another run than this fork"):
        train(runs.recipe(), project.run_dir, fork=ForkPoint(journal, 3))


def test_a_folder_with_someone_else_s_run_json_is_left_alone(project):
    project.write("run.json", "{}")
    with pytest.raises(RunFailed, match="not stepwell's"):
        train(project.recipe(), project.folder)
    assert (project.folder / "run.json").read_text() == "{}"


def test_only_the_same_fork_clears_a_fork_that_was_killed_while_it_copied(runs, project):
    point, fault = ForkPoint(Journal(runs.folder / "finished"), 3), Fault("journal.commits", 0, nth=2, victim="driver")
    with pytest.raises(DriverKilled):
        train(runs.recipe(), project.run_dir, fault, fork=point)
    assert fault.fired and project.journal.commits.numbers() == [1]
    with pytest.raises(BadInput, match="Run its `fork` command again"):
        train(runs.recipe(), project.run_dir)
    train(runs.recipe(), project.run_dir, fork=point)
    assert final_state(project.run_dir) == final_state(runs.folder / "finished")


@pytest.mark.parametrize("name", ["batches/000003-*", "journal/seals/000003.json"])
def test_what_can_t_be_rebuilt_is_named_with_a_command_that_saves_the_rest(runs, copy_of, project, name):
    journal = copy_of("killed", with_copies=False)
    cut(file := next(journal.folder.glob(name)))
    with pytest.raises(RunFailed, match=rf"{file.name} is missing or damaged.* saved is 2\b.*\n  stepwell fork .* 2$"):
        resume(journal)
    train(runs.recipe(), project.run_dir, fork=ForkPoint(journal, 2))
    assert final_state(project.run_dir) == final_state(runs.folder / "finished")


def test_a_lost_record_from_before_the_checkpoint_blocks_nothing(runs, copy_of):
    journal = copy_of("killed", with_copies=False)
    cut(journal.commits.file(1))
    resume(journal)
    assert journal.commits[4].fingerprint == Journal(runs.folder / "finished").commits[4].fingerprint


def test_a_damaged_model_is_exported_again_and_an_edited_one_is_kept(runs, copy_of):
    journal = copy_of("finished")

    def is_complete():
        with claim_folder(runs.recipe(), journal.folder, runtime := Runtime([])) as claim:
            assert bool(runtime.warnings) != claim.is_complete()
            return claim.is_complete()

    (journal.model / "generation_config.json").write_text("{}")
    template = (journal.model / "chat_template.jinja").read_bytes()
    (journal.model / "chat_template.jinja").write_text("{{ messages }}")
    assert is_complete()
    (journal.model / "chat_template.jinja").write_bytes(template)
    for name in ("tokenizer.json", "chat_template.jinja"):
        cut(journal.model / name)
        assert not is_complete() and list(journal.damaged.glob(f"*/{name}"))
        shutil.copytree(runs.folder / "finished/model", journal.model)
    cut(journal.model / "model.safetensors")
    assert main(["eval", str(journal.folder), str(runs.folder / "recipe.yaml")]) == 2
    assert "model.safetensors was damaged, so the model is rebuilt" in resume(journal).warnings[0]
    assert final_state(journal.folder) == final_state(runs.folder / "finished")


def test_an_adapter_that_was_taken_away_is_no_damage_but_half_of_one_is(project):
    train(project.recipe("policy.lora.enabled=true", "grpo.max_num_steps=1"), project.run_dir)
    journal = project.journal
    cut(weights := journal.adapter / "adapter_model.safetensors")
    assert (damaged_export(journal), damaged_export(journal, with_adapter=False)) == (weights, None)
    shutil.rmtree(journal.adapter)
    assert damaged_export(journal) is None


def test_without_a_run_dir_a_damaged_run_is_mended_and_goes_on(runs, project, monkeypatch):
    monkeypatch.chdir(project.folder)
    journal = Journal(shutil.copytree(runs.folder / "killed", project.folder / "runs/recipe-1"))
    journal.starts.file(1).unlink()
    assert train(runs.recipe(), None).run.journal.folder == journal.folder


def test_a_copy_made_of_hard_links_gets_none_of_the_original_s_later_records(runs, copy_of, tmp_path):
    journal = copy_of("killed")
    linked = Journal(shutil.copytree(journal.folder, tmp_path / "linked", copy_function=os.link))
    resume(journal)
    assert open_for_reading(linked.folder, Runtime([])).commits.numbers() == [1, 2, 3]


WORKER = """
from stepwell import TrainerWorker
from scale import SCALE


class Scaled(TrainerWorker):
    def loss(self, inputs):
        return SCALE * super().loss(inputs) + inputs.logprobs
"""


def test_a_run_outlasts_its_project_s_folder(tmp_path, tiny_model):
    (old := tmp_path / "old name").mkdir()
    project = Project(old, shutil.copytree(tiny_model, old / "model"))
    project.write("worker.py", WORKER)
    project.write("scale.py", "SCALE = 2")
    recipe = project.recipe(f"policy.worker_extension_cls={old}/worker.py:Scaled", "grpo.max_num_steps=3")
    train(recipe, tmp_path / "unbroken")
    train(recipe, project.run_dir, Fault("journal.commits", 1, "after", victim="driver"))
    cut(project.journal.code_file)
    train(recipe, project.run_dir, Fault("journal.commits", 2, "after", victim="driver"))
    new = old.rename(tmp_path / "new name")
    journal = Journal(new / "run")

    (tmp_path / "far/far/far/far/away").mkdir(parents=True)
    alone = Journal(shutil.copytree(journal.folder, tmp_path / "far/far/far/far/away/run"))
    export_step(alone, 1, tmp_path / "exported", False, pytest.fail)
    weights = load_file(tmp_path / "exported/model.safetensors")
    assert weights.keys() == (start := load_file(tiny_model / "model.safetensors")).keys()
    assert fingerprint_of(weights.items()) != fingerprint_of(start.items())

    (new / "train.jsonl").unlink()
    with pytest.raises(BadInput) as refusal:
        resume(journal)
    overrides = [
        f"policy.model_name={new}/model",
        f"policy.worker_extension_cls={new}/worker.py:Scaled",
        f"env.rewards.0.function={new}/rewards.py:score",
    ]
    assert shlex.split(str(refusal.value).splitlines()[-1]) == ["stepwell", "resume", str(journal.folder), *overrides]
    resume(journal, *overrides)
    assert final_state(journal.folder) == final_state(tmp_path / "unbroken")


def test_resume_keeps_its_rows_when_the_file_is_replaced(runs, project):
    train(project.recipe(), project.run_dir, Fault("journal.commits", 1, "after", victim="driver"))
    project.write_rows("train.jsonl", [{"question": "Another?"}])
    resume(project.journal)
    assert final_state(project.run_dir) == final_state(runs.folder / "finished")


def test_train_takes_the_run_s_rows_only_when_all_their_files_are_gone(runs, project):
    shutil.copy(project.folder / "train.jsonl", project.folder / "held.jsonl")
    recipe = project.recipe(f"data.validation={project.folder}/held.jsonl", "grpo.max_num_steps=1")
    train(recipe, project.run_dir)
    (project.folder / "held.jsonl").unlink()
    with pytest.raises(BadInput, match=r"held\.jsonl"):
        train(recipe, project.run_dir)
    (project.folder / "train.jsonl").unlink()
    with claim_folder(recipe, project.run_dir, runtime := Runtime([])) as claim:
        assert claim.is_complete() and "so the copy in" in runtime.warnings[0]


@pytest.mark.parametrize(
    "data",
    [
        "{train: '*.jsonl', validation: null, split_validation_size: 2}",
        "{train: null, validation: auto, mixture: [{name: a, train: ages}, {name: b, train: '*.jsonl'}]}",
    ],
)
def test_a_copy_of_the_data_has_the_digest_of_its_source(project, monkeypatch, data):
    monkeypatch.chdir(project.folder)
    project.write_rows("é,].jsonl", [{"question": 'A "é"\u2028],', "answer": 1.5, "more": {"b": [1e-7], "a": None}}])
    settings = project.recipe(f"data={data}").data
    project.run_dir.mkdir()
    written, read = copy_datasets(settings, project.run_dir), describe_copies(settings, project.run_dir)
    assert {split: (each.digest, [part.rows for part in each.parts]) for split, each in read.items()} == {
        split: (each.digest, [part.rows for part in each.parts]) for split, each in written.items()
    }
