"""`format-1/` is a run folder as the first release wrote it, less its model files. It must always open."""

import json
import shutil
from pathlib import Path

from pydantic import create_model

from stepwell.configs.env import RewardConfig
from stepwell.configs.recipe import Recipe
from stepwell.configs.released import stable_settings
from stepwell.records import views
from stepwell.records.identity import differences, last_start, recipe_of, validation_method
from stepwell.records.journal import Journal
from stepwell.records.retention import retained_steps


def test_a_format_1_folder_opens_whole(tmp_path):
    journal = Journal.existing(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run"))
    status, start = views.status(journal), last_start(journal)
    assert (status["state"], status["step"], status["fingerprint"]) == ("completed", 1, "4198646129bf657e")
    assert [recovery["role"] for recovery in status["recoveries"]] == ["scorer"]
    assert [line["step"] for line in views.metrics(journal)] == [0, 1]
    samples = list(views.rollouts(journal, 1))
    assert [sample["reward"] for sample in samples] == [sum(sample["completion_ids"]) % 11 / 10 for sample in samples]
    assert len(samples) == 6 and retained_steps(journal) == [0, 1]
    assert journal.commits[1].settings == recipe_of(start).update_settings()
    assert differences(start, recipe_of(start), start.inputs) == {}


def test_keys_that_a_later_release_adds_count_only_once_they_are_set():
    journal = Journal(Path(__file__).with_name("format-1"))
    start, env = last_start(journal), Recipe.model_fields["env"].annotation
    reward = create_model("Reward", __base__=RewardConfig, on_none=(str, "unscorable"))
    env = create_model("Env", __base__=env, rewards=(tuple[reward, ...], ...), agent=(str | None, None))
    later = create_model("Recipe", __base__=Recipe, env=(env, ...), sft=(RewardConfig | None, None))

    def with_env(**changes):
        return later.model_validate(start.recipe | {"env": start.recipe["env"] | changes})

    assert json.dumps(stable_settings(with_env())) == json.dumps(start.recipe)
    assert validation_method(with_env(), start.inputs) == journal.validations[0].method
    assert differences(start, with_env(), start.inputs) == {}
    skipping = [start.recipe["env"]["rewards"][0] | {"on_none": "skip"}]
    for changed in (with_env(agent="agent.py:run"), with_env(rewards=skipping)):
        assert validation_method(changed, start.inputs) != journal.validations[0].method
        assert differences(start, changed, start.inputs)
