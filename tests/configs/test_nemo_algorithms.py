import pytest

from stepwell.cli.main import main
from stepwell.configs.loader import load_recipe

POLICY = """
policy: &policy
  model_name: some/model
  train_global_batch_size: 24
  train_micro_batch_size: 3
  max_total_sequence_length: 200
  precision: bfloat16
  dtensor_cfg: {enabled: true, tensor_parallel_size: 2}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 3e-6}}
cluster: {num_nodes: 1, gpus_per_node: 8}
"""
TEACHER = """
teacher:
  <<: *policy
  model_name: big/model
  dtensor_cfg: {enabled: true, tensor_parallel_size: 4}
data: {train: {dataset_name: DeepScaler}, validation: {dataset_name: AIME2024}, default: {env_name: math}}
env: {math: {num_workers: 2}}
checkpointing: {metric_name: 'val:accuracy', higher_is_better: true}
"""


@pytest.fixture
def convert(tmp_path, capsys):
    def convert(text):
        """The loaded recipe, and the listed settings that do and don't change training."""
        (tmp_path / "theirs.yaml").write_text(POLICY + text)
        assert main(["convert", str(tmp_path / "theirs.yaml"), "-o", str(tmp_path / "out.yaml")]) == 0
        same, _, changed = capsys.readouterr().out.partition("training changes")
        keys = [{line.split()[0] for line in part.splitlines() if " = " in line} for part in (changed, same)]
        return load_recipe(tmp_path / "out.yaml"), *keys

    return convert


def ranking(recipe):
    return recipe.checkpointing.metric_name, recipe.checkpointing.higher_is_better


def test_sft_takes_its_batch_from_the_policy_and_starts_no_generator(convert):
    recipe, changed, same = convert("""
sft: {max_num_steps: 7, val_period: -1, val_batches: 3, val_global_batch_size: 5, val_micro_batch_size: 1}
checkpointing: {metric_name: 'val:val_loss', higher_is_better: false}
data:
  add_eos: true
  add_generation_prompt: true
  train: {dataset_name: OpenMathInstruct-2, output_key: generated_solution, split_validation_size: 0.05}
  default: {processor: sft_processor}
""")
    sft, policy = recipe.sft, recipe.policy
    assert (sft.batch_size, sft.max_num_steps, sft.max_num_epochs) == (24, 7, 1)
    assert (sft.val_period, sft.max_val_samples) == (0, 15)
    assert (policy.train_global_batch_size, policy.train_mb_tokens, policy.parallel.data) == (None, 600, 4)
    assert (recipe.data.completion_key, recipe.data.answer_key) == ("generated_solution", None)
    assert ranking(recipe) == ("validation/loss", False) and not recipe.needs_generator
    assert (changed, same) == (set(), {"sft.val_micro_batch_size"})


def test_what_sft_can_t_do_is_listed(convert):
    recipe, changed, same = convert("""
sft: {only_unmask_final: true}
checkpointing: {metric_name: 'val:perplexity', higher_is_better: true}
data: {add_bos: false, add_eos: false, add_generation_prompt: false, train: {dataset_name: squad}}
""")
    tokens = {f"data.add_{name}" for name in ("bos", "eos", "generation_prompt")}
    assert changed == {"sft.only_unmask_final", "data.train.dataset_name", *tokens}
    assert same == {"checkpointing.metric_name", "checkpointing.higher_is_better"}
    assert ranking(recipe) == ("validation/loss", False)


def test_openai_rows_keep_their_columns(convert, tmp_path):
    recipe, changed, _ = convert("""
sft: {}
data: {dataset_name: openai_format, train_data_path: t.jsonl, val_data_path: v.jsonl, chat_key: turns,
       system_prompt: Be kind., tool_key: tools, system_key: persona}
""")
    data = recipe.data
    assert (data.validation, data.prompt_key, data.system_prompt) == (str(tmp_path / "v.jsonl"), "turns", "Be kind.")
    assert changed == {"data.system_key"}


def test_dpo_keeps_its_loss_and_counts_pairs(convert):
    recipe, changed, same = convert("""
dpo: {preference_average_log_probs: true, sft_average_log_probs: '${.preference_average_log_probs}',
      sft_loss_weight: 0, preference_loss: ipo}
checkpointing: {metric_name: 'val:validation-my_set_accuracy', higher_is_better: true}
data:
  train: {data_path: owner/pairs, split: part}
  default: {dataset_name: BinaryPreferenceDataset, prompt_key: q, chosen_key: good, rejected_key: bad}
""")
    dpo, data = recipe.dpo, recipe.data
    assert (dpo.batch_size, dpo.reference_policy_kl_penalty, dpo.preference_average_log_probs) == (24, 0.05, True)
    assert (data.train, data.prompt_key, data.chosen_key, data.rejected_key) == (
        "owner/pairs::part",
        "q",
        "good",
        "bad",
    )
    assert recipe.micro_batch_tokens == 1200 and ranking(recipe) == ("validation/preference_accuracy", True)
    assert (changed, same) == ({"dpo.preference_loss"}, {"dpo.sft_average_log_probs"})


def test_distillation_becomes_grpo_with_a_teacher_and_its_other_loss_is_listed(convert):
    recipe, changed, same = convert(f"""{TEACHER}
distillation: {{num_prompts_per_step: 48, max_num_steps: 9, topk_logits_k: 32, val_batch_size: 4}}
loss_fn: {{kl_type: mixed, mixed_kl_weight: 0.5, zero_outside_topk: false}}
""")
    grpo, teacher = recipe.grpo, recipe.distillation
    assert (grpo.num_prompts_per_step, grpo.num_generations_per_prompt, grpo.max_num_steps) == (48, 1, 9)
    assert (teacher.teacher, teacher.parallel.tensor, teacher.parallel.data) == ("big/model", 4, 2)
    assert recipe.policy.train_global_batch_size == 24 and not recipe.needs_reference
    assert recipe.has_rewards and ranking(recipe) == ("validation/accuracy", True)
    assert changed == {"loss_fn.kl_type", "loss_fn.mixed_kl_weight", "distillation.topk_logits_k"}
    assert {"teacher", "distillation.val_batch_size"} <= same


def test_distillation_s_rewards_are_left_out_where_they_would_train(convert):
    recipe, _, same = convert(TEACHER + "distillation: {num_prompts_per_step: 12, num_generations_per_prompt: 4}")
    assert not recipe.has_rewards and ranking(recipe) == ("validation/teacher_kl", False)
    assert {"env", "checkpointing.metric_name"} <= same
