"""The GRPO family, mixtures and conversations, in whole runs."""

import json
import statistics
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from stepwell.configs.loader import load_recipe
from stepwell.errors import BadInput, RunFailed
from stepwell.records import views
from stepwell.records.fork import ForkPoint
from tests.inprocess import Fault, Runtime, train
from tests.project import final_state

pytestmark = pytest.mark.usefixtures("prefect")

EXAMPLES = Path(__file__).parents[2] / "examples"
SPARSE = "def score(completion_ids): return float(sum(completion_ids) % 4 == 0)"


def trained_twice(project, recipe):
    """Once clean, and once with a killed trainer and then a killed driver."""
    train(recipe, project.folder / "clean")
    faults = Fault("trainer.update", 2, "after"), Fault("journal.commits", 4, victim="driver")
    train(recipe, project.run_dir, *faults)
    train(recipe, project.run_dir)
    assert all(fault.fired for fault in faults) and project.status()["exact"]
    assert final_state(project.run_dir) == final_state(project.folder / "clean")
    assert len({commit.fingerprint for commit in project.journal.commits}) > 2


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        ("dapo", ["policy.scheduler={name: cosine, warmup_steps: 1}", "grpo.async_grpo.enabled=true"]),
        ("gspo", ["policy.train_global_batch_size=3", "grpo.adv_estimator.name=gdpo"]),
        ("reinforce-plus-plus", ["grpo.seq_logprob_error_threshold=2", "grpo.advantage_clip_high=1"]),
    ],
)
def test_each_recipe_composes_and_recovers_exactly(project, base, overrides):
    project.write("rewards.py", SPARSE)
    trained_twice(project, load_recipe(project.write("mine.yaml", f"defaults: [recipe.yaml, {base}]"), overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        ["loss_fn.sequence_level_importance_ratios=true"],
        ["loss_fn.use_cispo=true", "loss_fn.ratio_clip_c=3"],
        ["loss_fn={use_kl_in_reward: true, reference_policy_kl_penalty: 0.1}"],
        ["grpo.adv_estimator={name: reinforce_plus_plus, use_leave_one_out_baseline: true}"],
        ["grpo.adv_estimator.name=gdpo", "grpo.reward_shaping.enabled=true"],
        ["grpo.reward_scaling.target_min=-1"],
        ["grpo.batch_multiplier=2"],
        ["grpo.max_rollout_turns=2"],
        ["grpo.stop_at_validation_threshold=1"],
        ["policy.scheduler.min_lr=1e-6"],
    ],
    ids=lambda overrides: overrides[-1],
)
def test_settings_that_contradict_each_other_or_have_no_effect_are_refused(overrides):
    with pytest.raises(BadInput, match=overrides[0].partition(".")[0].partition("=")[0]):
        load_recipe("quickstart", overrides)


def test_dynamic_sampling_draws_on_until_the_batch_is_full_and_says_when_it_gives_up(project):
    project.write("rewards.py", SPARSE)
    runtime = train(project.recipe("grpo.use_dynamic_sampling=true", "grpo.max_num_epochs=2"), project.run_dir)
    seals = list(project.journal.seals)
    drawn = [seal.metrics["train/prompts"] for seal in seals]
    assert max(drawn) > 2 and seals[-2].cursor < 10 <= seals[-1].cursor == sum(drawn) and not runtime.warnings
    for seal in seals:
        samples = list(views.rollouts(project.journal, seal.step))
        assert len(samples) == 6 and all(sample["advantage"] for sample in samples)

    project.write("rewards.py", "def score(completion): return 0")
    recipe = project.recipe(
        "grpo={use_dynamic_sampling: true, dynamic_sampling_max_gen_batches: 2, max_num_steps: 10}",
        "policy.generation={max_new_tokens: 1, top_k: 1}",
    )
    with pytest.raises(RunFailed, match="no step had any signal"):
        train(recipe, project.folder / "flat", runtime=(runtime := Runtime(())))
    assert runtime.count("scorer.write_batch") == 10 and runtime.run.journal.cursor_after(10) == 40
    assert [
        text for text in ("only 0 groups", "no group has had", "been cut off") if text not in str(runtime.warnings)
    ] == []


def test_shaping_comes_before_advantages_and_filtered_replies_stay_in_the_baseline(project):
    project.write("rewards.py", "def score(completion_ids): return completion_ids[0] / 260")
    stops = f"policy.generation.stop_token_ids={list(range(0, 260, 8))}"
    shaping = "grpo.reward_shaping={enabled: true, stop_properly_penalty_coef: 0.5}"
    settings = "grpo={overlong_filtering: true, max_num_steps: 1, num_generations_per_prompt: 8}"
    train(project.recipe(stops, shaping, settings, "grpo.adv_estimator.normalize_rewards=false"), project.run_dir)
    group = list(views.rollouts(project.journal, 1))[:8]
    cut = [sample["finish_reason"] == "length" for sample in group]
    rewards = [sample["completion_ids"][0] / 260 / (1 + is_cut) for sample, is_cut in zip(group, cut, strict=True)]
    expected = [None if c else pytest.approx(r - statistics.mean(rewards)) for r, c in zip(rewards, cut, strict=True)]
    assert 0 < sum(cut) < 8 and [sample["advantage"] for sample in group] == expected


def test_a_run_ends_at_the_validation_that_meets_its_threshold_and_a_schedule_leaves_the_past_alone(project):
    project.write("rewards.py", "def score(completion_ids):\n    return -completion_ids[0] / 260")
    settings = ("policy.scheduler.name=linear", "grpo.max_num_steps=8", "grpo.val_at_start=false")
    train(project.recipe(*settings, "grpo.stop_at_validation_threshold=-1"), project.run_dir)
    assert (project.status()["state"], project.status()["step"]) == ("completed", 2) and project.journal.model.is_dir()
    train(project.recipe(*settings, "grpo.max_num_steps=10", "grpo.stop_at_validation_threshold=-1"), project.run_dir)
    assert project.status()["step"] == 2
    train(project.recipe(*settings, "grpo.max_num_steps=10"), project.run_dir, Fault("trainer.update", 4))
    rates = [commit.metrics["train/lr"] for commit in project.journal.commits]
    assert rates[:4] == pytest.approx([0.01, 0.00875, 0.008, 0.007]) and project.status()["exact"]


def test_each_dataset_of_a_mixture_has_its_share_its_rewards_and_its_validation(project):
    project.write_rows("other.jsonl", [{"input": f"Say {i}", "level": 7} for i in range(2)])
    project.write("level.py", "def level(level, completion_ids): return level + completion_ids[0] / 1000")
    mixture = [
        {"name": "sums", "train": "train.jsonl", "validation": "train.jsonl", "weight": 3},
        {
            "name": "say",
            "train": "other.jsonl",
            "validation": "other.jsonl",
            "rewards": ["level.py:level"],
            "system_prompt": "Obey.",
        },
    ]
    text = f"defaults: recipe.yaml\ndata: {json.dumps({'train': None, 'validation': None, 'mixture': mixture})}"
    trained_twice(project, load_recipe(project.write("mixed.yaml", text)))
    samples = [sample for step in range(1, 5) for sample in views.rollouts(project.journal, step)]
    assert (
        sorted((s["reward"] >= 7, "Obey." in s["prompt"]) for s in samples)
        == [(False, False)] * 18 + [(True, True)] * 6
    )
    sums, say, both = (
        project.journal.metrics_of(4)[f"validation/{at}accuracy"] for at in ("datasets/sums/", "datasets/say/", "")
    )
    assert sums <= 1 and say >= 7 and both == pytest.approx((sums + say) / 2)


def test_a_game_of_several_turns_is_learnt_on_the_model_s_own_tokens_and_survives_a_kill(project, tiny_model):
    settings = [f"policy.model_name={tiny_model}", "policy.optimizer.lr=1e-2", "policy.generation.max_new_tokens=3"]
    settings += ["grpo.num_generations_per_prompt=16", "grpo.max_num_steps=12", "logger.mlflow.trace_period=0"]
    recipe = load_recipe(EXAMPLES / "game/recipe.yaml", settings)
    train(recipe, project.run_dir)
    before, after = (each.metrics["validation/accuracy"] for each in project.journal.validations)
    assert after > 2 * before > 0
    assert project.journal.metrics_of(12)["train/token_mult_prob_error"] < 1.001

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    sample = next(each for each in views.rollouts(project.journal, 1) if len(each["turns"]) == 5)
    given = [token for token, own in zip(sample["completion_ids"], sample["is_generated"], strict=True) if not own]
    answers = [f"</s><turn>user\n{turn['content']}</s><turn>assistant\n" for turn in sample["turns"][1::2]]
    assert tokenizer.decode(given) == "".join(answers) and sum(sample["is_generated"]) == 9

    shorter = load_recipe(EXAMPLES / "game/recipe.yaml", [*settings, "grpo.max_num_steps=3"])
    faults = Fault("generator.serve", 2, "after"), Fault("trainer.update", 3)
    killed = train(shorter, project.folder / "killed", *faults).run.journal
    assert (
        all(fault.fired for fault in faults) and killed.commits[3].fingerprint == project.journal.commits[3].fingerprint
    )


def test_a_fork_onto_new_data_has_a_decay_and_a_goal_of_its_own(project):
    settings = ("policy.scheduler.name=linear", "grpo.max_num_epochs=1", "grpo.max_num_steps=99", "grpo.val_period=3")
    train(project.recipe(*settings), project.run_dir)
    rows = project.write_rows("new.jsonl", [{"question": f"New {i}?", "answer": i} for i in range(6)])
    stricter = project.write("strict.py", "def score(completion_ids): return -1 - completion_ids[0]")
    changes = f"data.train={rows}", f"env.rewards=['{stricter}:score']", "grpo.stop_at_validation_threshold=0"
    fork = train(project.recipe(*settings, *changes), project.folder / "fork", fork=ForkPoint(project.journal, 3))
    rates = [commit.metrics["train/lr"] for commit in fork.run.journal.commits]
    assert rates[3:] == pytest.approx([0.01 * left / 6 for left in (3, 2, 1)])
