"""A run that starts from another's folder, and how MLflow and `evaluate` treat each algorithm."""

import json
import math
import shutil
import uuid

import pytest
import torch
from prefect import flow
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepwell
from stepwell.cli.main import main
from stepwell.configs.loader import load_recipe
from stepwell.configs.policy import PolicyConfig
from stepwell.errors import BadInput
from stepwell.flows.inputs import find_model
from stepwell.flows.prefect_client import using
from stepwell.records import lock, views
from stepwell.records.journal import Journal
from stepwell.records.lineage import origin_of, parent_of
from stepwell.records.schema import End
from stepwell.records.tracking.picture import draw
from stepwell.workers.models.source import config_folder
from tests.inprocess import train
from tests.pipelines import add_sft_recipe, in_this_process
from tests.project import Project, mlflow_of
from tests.tiny import tiny_tokenizer

SHORT = ("grpo.max_num_steps=1", "data.validation=null")
NAME = f"stages-{uuid.uuid4().hex[:8]}"


def sft_recipe(project, *overrides):
    promoted = (f"data.validation={project.folder}/train.jsonl", f"name={NAME}", "logger.mlflow.promote_to=best")
    return load_recipe(project.folder / "sft.yaml", [*promoted, *overrides])


@pytest.fixture(scope="module")
def sft(tmp_path_factory, tiny_model, prefect_server):
    """A finished SFT run with LoRA and a chat template of its own, whose version has the alias `best`."""
    project = Project(tmp_path_factory.mktemp("sft"), tiny_model)
    add_sft_recipe(project)
    with using(prefect_server):
        train(sft_recipe(project, "policy.lora.enabled=true"), project.run_dir)
    return project


@pytest.fixture
def parent(sft, tmp_path):
    return Journal(shutil.copytree(sft.run_dir, tmp_path / "parent"))


def evaluate(recipe, **arguments):
    with in_this_process():
        return flow(lambda: stepwell.evaluate(recipe, **arguments), name="evaluates")()


def first_prompt(journal, step):
    return tiny_tokenizer().decode(next(iter(views.rollouts(journal, step)))["prompt_ids"])


def labels(journal):
    return [[line.get_label() for line in axes.lines] for axes in draw(journal).axes[:-1]]


def test_a_run_starts_from_a_folder_with_its_template_and_stays_pinned_to_it(sft, parent, project, prefect, capsys):
    recipe = project.recipe(*SHORT, f"policy.model_name={parent.folder}")
    train(recipe, project.run_dir)
    child, weights = project.journal, (sft.journal.model / "model.safetensors").read_bytes()
    assert (child.starting_model / "model.safetensors").read_bytes() == weights
    assert first_prompt(child, 1).startswith("user: What is")
    assert (parent_of(child).folder, parent_of(child).step, parent_of(parent)) == (str(parent.folder), 2, None)
    assert project.status()["parent"]["folder"] == str(parent.folder)
    assert main(["status", str(child.folder)]) == 0 and f"{parent.folder}, step 2" in capsys.readouterr().out
    client, run_id = mlflow_of(child)
    tags, parent_id = client.get_run(run_id).data.tags, mlflow_of(parent)[1]
    assert (tags["mlflow.parentRunId"], tags["stepwell.started_from"]) == (parent_id, str(parent.folder))
    assert parent_id in tags["mlflow.note.content"] and "Open this run in Prefect" in tags["mlflow.note.content"]

    (parent.model / "chat_template.jinja").unlink()  # not in place: the file may be a hard link
    (parent.model / "chat_template.jinja").write_text("{{ messages[0].content }}" * 20)
    longer = project.recipe(*SHORT, f"policy.model_name={parent.folder}", "grpo.max_num_steps=2")
    (warning,) = train(longer, project.run_dir, resuming=True).warnings[:1]
    assert "so the copy in" in warning and first_prompt(child, 2).startswith("user: What is")


def test_every_name_of_a_run_s_model_leads_to_that_run(sft, project):
    names = (sft.run_dir, sft.journal.model, f"models:/{NAME}/1")
    models = [find_model(project.recipe(f"policy.model_name={name}")) for name in names]
    expected = (sft.journal.header().run_id, str(sft.run_dir), 2, mlflow_of(sft.journal)[1])
    assert [tuple(model.origin.model_dump().values()) for model in models] == [expected] * 3
    assert origin_of(sft.journal.adapter) == models[0].origin
    assert models[0].revision == models[1].revision and find_model(project.recipe()).origin is None
    assert (config_folder(PolicyConfig(model_name=str(sft.run_dir))) / "config.json").is_file()


def test_a_run_without_a_final_model_is_refused_with_the_remedy(parent, project):
    def refusal():
        with pytest.raises(BadInput, match=r"^policy\.model_name: ") as caught:
            find_model(project.recipe(f"policy.model_name={parent.folder}"))
        return str(caught.value)

    (parent.model / "model.safetensors").unlink()
    assert f"model.safetensors is missing or damaged. `stepwell resume {parent.folder}`" in refusal()
    parent.ends.append(End(start=1, state="failed", message="the grader is down"))
    assert f"failed after step 2. Finish it with `stepwell resume {parent.folder}`" in refusal()
    parent.starts.append(parent.starts.last())
    assert "was killed after step 2" in refusal() and f"stepwell export {parent.folder} --step 2" in refusal()
    with lock.holding(parent.folder / lock.LOCK):
        assert "is still running" in refusal()


def test_without_rewards_mlflow_shows_the_loss_and_promotes_the_lower(sft, prefect, tmp_path):
    client, run_id = mlflow_of(sft.journal)
    first = client.get_model_version(NAME, "1")
    assert labels(sft.journal) == [["train/loss", "validation/loss"]]
    assert first.tags["stepwell.algorithm"] == client.get_run(run_id).data.tags["stepwell.algorithm"] == "sft"
    assert f"{sft.journal.metrics_of(2)['validation/loss']:.4g}" in first.description
    assert "reward" not in first.description and "accuracy" not in first.description
    for name, rate, holder, words in (("worse", 5, 1, "does not beat"), ("better", 1e-3, 3, "Promoted to @best")):
        recipe = sft_recipe(sft, f"policy.model_name=models:/{NAME}@best", f"policy.optimizer.lr={rate}")
        note = train(recipe, tmp_path / name).notes[-1]
        before, after = (each.metrics["validation/loss"] for each in Journal(tmp_path / name).before_and_after())
        assert (after < before) == (name == "better") and words in note and "its validation loss of" in note
        assert int(client.get_registered_model(NAME).aliases["best"]) == holder
    tags = client.get_run(mlflow_of(Journal(tmp_path / "better"))[1]).data.tags
    assert tags["stepwell.started_from_run"] == run_id and "mlflow.parentRunId" not in tags


def logprob(folder, prompt, reply):
    """Under plain transformers: the sum for the reply and its EOS, and the number of those tokens."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    start = tokenizer(f"user: {prompt}{tokenizer.eos_token}assistant: ", add_special_tokens=False).input_ids
    end = tokenizer(reply + tokenizer.eos_token, add_special_tokens=False).input_ids
    with torch.no_grad():
        logits = model(torch.tensor([start + end])).logits[0, len(start) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(end)), end].sum()), len(end)


def test_an_sft_recipe_evaluates_to_its_loss_or_with_rewards_to_its_accuracy(sft, prefect):
    rows = [json.loads(line) for line in (sft.folder / "train.jsonl").read_text().splitlines()]
    sums, counts = zip(*(logprob(sft.journal.model, row["question"], str(row["answer"])) for row in rows), strict=True)
    found = evaluate(sft_recipe(sft), model=sft.run_dir)
    assert found.metrics == {"loss": pytest.approx(-sum(sums) / sum(counts), abs=1e-4)}
    reward = sft.write("small.py", "def is_small(answer):\n    return float(int(answer) < 4)")
    judged = sft_recipe(sft, f"env.rewards=['{reward}:is_small']", "policy.generation.max_new_tokens=4")
    found = evaluate(judged, model=sft.run_dir)
    assert (found.prompts, found.accuracy) == (5, 0.4)


def test_a_dpo_recipe_evaluates_a_model_against_its_own_starting_model(sft, project, prefect, tiny_model):
    pairs = [{"prompt": f"What is {i} + {i}?", "chosen": str(2 * i), "rejected": "no" * i} for i in range(1, 5)]
    rows = project.write_rows("pairs.jsonl", pairs)
    settings = sft_recipe(sft, "policy.lora.enabled=true").public() | {
        "data": {"train": str(rows), "validation": str(rows)}
    }
    recipe = {"policy": settings["policy"], "data": settings["data"], "dpo": {"batch_size": 2}}

    def ratio(prompt, reply):
        return logprob(sft.journal.model, prompt, reply)[0] - logprob(tiny_model, prompt, reply)[0]

    margins = [
        0.1 * (ratio(pair["prompt"], pair["chosen"]) - ratio(pair["prompt"], pair["rejected"])) for pair in pairs
    ]
    found = evaluate(recipe, model=sft.run_dir)
    assert found.model == str(sft.run_dir) and all(abs(margin) > 1e-3 for margin in margins)
    assert found.metrics == pytest.approx(
        {
            "loss": sum(math.log1p(math.exp(-margin)) for margin in margins) / 4,
            "margin": sum(margins) / 4,
            "preference_accuracy": sum(margin > 0 for margin in margins) / 4,
        },
        abs=1e-4,
    )
    with pytest.raises(BadInput, match="Name that model with `model`"):
        evaluate(recipe)


def test_distillation_without_rewards_is_drawn_promoted_and_evaluated_by_teacher_kl(sft, project, prefect):
    settings = ("env.rewards=[]", f"distillation.teacher={sft.run_dir}", "logger.mlflow.promote_to=best")
    recipe = project.recipe(*settings, "grpo.max_num_steps=1", f"name={NAME}-student")
    assert "Promoted to @best" in train(recipe, project.run_dir).notes[-1]
    kl = project.journal.metrics_of(1)["validation/teacher_kl"]
    assert labels(project.journal) == [["train/teacher_kl", "validation/teacher_kl"]]
    assert f"{kl:.4g}" in mlflow_of(project.journal)[0].get_model_version(f"{NAME}-student", "1").description
    assert evaluate(recipe, model=project.run_dir).metrics["teacher_kl"] == pytest.approx(kl, abs=1e-4)
