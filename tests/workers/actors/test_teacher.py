"""The teacher's logprobs at each layout, and for vocabularies that are padded differently."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from stepwell.configs.loader import load_recipe
from stepwell.dataplane.meta import KVBatchMeta, SampleKey
from stepwell.dataplane.stores.simple import SimpleStore
from stepwell.errors import BadInput
from stepwell.flows.inputs import find_model
from stepwell.processes.addresses import LOOPBACK
from stepwell.records.schema import Inputs
from stepwell.workers.actors.base import WorkerSetup
from stepwell.workers.actors.teacher import PADDING_LOGPROB, TeacherWorker
from stepwell.workers.cluster.out_of_memory import out_of_memory
from tests.optional import require
from tests.tiny import VOCAB_SIZE, save_tiny_model
from tests.workers.training.ranks import run_on_ranks

GROUPS = [("a", [5, 6, 7], [[8, 9], [10, 11, 12, 2]]), ("b", [13], [[14, 15, 16]]), ("a", [17, 18], [[19], [20, 21]])]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    return {name: save_tiny_model(tmp_path_factory.mktemp(name), seed=i, tied=False) for i, name in enumerate("ab")}


def setup_of(teachers, *overrides):
    mixture = ", ".join(f"{{name: {name}, train: ages, teacher: {folder}}}" for name, folder in teachers.items())
    recipe = load_recipe("distill", ["data.train=null", f"data.mixture=[{mixture}]", *overrides])
    found = {name: find_model(recipe.as_teacher_of(name)) for name in teachers}
    return WorkerSetup(recipe, Inputs(model=found["a"], data={}, reward_code={}, teachers=found), Path(), 1)


def score(setup, groups):
    """What this rank wrote, by group, and the log-ratios to a sampler whose logprobs are 0."""
    worker = TeacherWorker(setup)
    worker.connect(SimpleStore.in_this_process(), LOOPBACK)
    for at, (_, prompt, replies) in enumerate(groups):
        columns = {"prompt_ids": [np.array(prompt)], "completion_ids": list(map(np.array, replies))}
        columns["sampler_logprobs"] = [np.zeros(len(reply)) for reply in replies]
        worker.client.write_groups({str(at): columns})
    samples = [
        (SampleKey(str(at), i), len(prompt), len(reply), at, dataset)
        for at, (dataset, prompt, replies) in enumerate(groups)
        for i, reply in enumerate(replies)
    ]
    keys, prompts, replies, numbers, datasets = zip(*samples, strict=True)
    batch = KVBatchMeta(keys, {n: n for n in columns}, prompts, replies, {"group": numbers, "dataset": datasets})
    written = {}
    worker.client.put = written.update
    worker.add_teacher_logprobs(batch, "x")
    return [(int(key.partition("/")[0]), rows) for key, rows in written.items()], worker.log_ratios(batch)


@torch.no_grad()
def plain(folder, prompt, reply):
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(reply)), reply].tolist()


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        ("torch", "data"),
        *(
            pytest.param(*each, marks=pytest.mark.extended)
            for each in [("torch", "tensor"), ("torch", "context"), ("megatron", "tensor"), ("megatron", "pipeline")]
        ),
    ],
)
def test_two_sharded_teachers_give_what_each_gives_whole(teachers, backend, layout):
    if backend == "megatron":
        require("megatron")
    setup = setup_of(teachers, f"policy.backend={backend}", f"distillation.parallel.{layout}=2")
    ranks = run_on_ranks(2, score, setup, GROUPS)
    written = sorted((pair for own, _ in ranks for pair in own), key=lambda pair: pair[0])
    assert [at for at, _ in written] == [0, 1, 2], "exactly one rank writes each group"
    expected = [plain(teachers[dataset], prompt, reply) for dataset, prompt, replies in GROUPS for reply in replies]
    assert np.concatenate([row for _, rows in written for row in rows]) == pytest.approx(
        np.concatenate(expected), abs=1e-4
    )
    assert ranks[0][1] == pytest.approx([-sum(each) for each in expected], abs=1e-4)


def test_an_id_that_only_the_student_s_padding_has_is_penalised_and_not_read(teachers):
    padding = VOCAB_SIZE + 3
    (((_, (mixed, alone)),), _) = score(setup_of(teachers), [("a", [5, padding, 6], [[7, padding, 8], [padding]])])
    first, last = plain(teachers["a"], [5, 6], [7, 8])
    assert mixed == pytest.approx([first, PADDING_LOGPROB, last], abs=1e-4) and alone == [PADDING_LOGPROB]


def test_a_teacher_with_more_padding_scores_over_its_whole_vocabulary(teachers, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(teachers["a"])
    model.resize_token_embeddings(VOCAB_SIZE + 60, mean_resizing=False)
    model.save_pretrained(tmp_path)
    (((_, (found,)),), _) = score(setup_of({"a": tmp_path}), [("a", [5, 6], [[7, VOCAB_SIZE + 3, 8]])])
    assert found == pytest.approx(plain(tmp_path, [5, 6], [7, VOCAB_SIZE + 3, 8]), abs=1e-4)


def test_a_replacement_refuses_a_teacher_whose_files_have_changed(tmp_path):
    setup = setup_of({"a": save_tiny_model(tmp_path)})
    save_tiny_model(tmp_path, seed=1)
    with pytest.raises(BadInput, match=r"^data\.mixture\.0\.teacher: .* has changed since the run began"):
        TeacherWorker(setup)


def test_a_teacher_out_of_memory_is_advised_to_shard_itself(teachers):
    advice = str(out_of_memory(RuntimeError("CUDA out of memory."), "teacher", setup_of(teachers)))
    assert "the teacher ran out" in advice and "distillation.parallel" in advice and "policy.parallel" not in advice
