"""What a run's prompts hold, from the data to the rewards and across days."""

import json
from datetime import date

import pytest

from stepwell.errors import BadInput
from stepwell.flows import inputs
from stepwell.records import views
from stepwell.records.fork import ForkPoint
from stepwell.records.journal import Journal
from tests.inprocess import Fault, train
from tests.tiny import CHAT_TEMPLATE

pytestmark = pytest.mark.usefixtures("prefect")

SHORT = "grpo.max_num_steps=2", "data.validation=null", "grpo.val_period=0"


def template(text):
    return f"policy.tokenizer.chat_template={text}"


def test_a_run_and_its_fork_render_prompts_with_the_day_on_which_it_began(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    recipe = project.recipe(*SHORT, template("{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE))
    with monkeypatch.context() as earlier:
        today = inputs.Inputs
        earlier.setattr(inputs, "Inputs", lambda **fields: today(**fields, date=date(2021, 3, 4)))
        journal = train(recipe, None, Fault("journal.commits", 1, "after", victim="driver")).run.journal
    assert journal.commits.last_number() == 1
    train(recipe, None)
    train(recipe, project.run_dir, fork=ForkPoint(journal, 1))
    for each in (journal, Journal(project.run_dir)):
        assert {sample["prompt"][:11] for sample in views.rollouts(each, 2)} == {"04 Mar 2021"}


def test_rewards_get_the_start_of_the_reply_that_each_prompt_held(project):
    start = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is"}]
    rows = [{"prompt": start, "answer": 1, "held": "It is"}, {"prompt": "Q", "answer": 1, "held": "<think>\n"}]
    project.write_rows("train.jsonl", rows)
    project.write(
        "rewards.py",
        "def score(reply_prefix, held, completion_ids):\n"
        "    return 10 * (reply_prefix == held) + sum(completion_ids) % 7 / 7\n",
    )
    thinks = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    train(project.recipe(*SHORT, "grpo.max_num_steps=1", template(thinks)), project.run_dir)
    samples = list(views.rollouts(project.journal, 1))
    assert {sample["prompt"].rpartition("assistant\n")[2] for sample in samples} == {"It is", "<think>\n"}
    assert all(sample["reward"] >= 10 for sample in samples)


def test_a_prompt_of_15_megabytes_is_refused_with_its_line(project):
    project.write("train.jsonl", json.dumps({"question": "Q"}) + "\n" + json.dumps({"question": "word " * 3_000_000}))
    with pytest.raises(BadInput, match=r"train\.jsonl, line 2: the prompt has about 1\d{7} tokens"):
        train(project.recipe(*SHORT), project.run_dir)
