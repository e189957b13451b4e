# Check it:  stepwell check recipe.yaml
# Train it:  stepwell train recipe.yaml
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id, a model's or a run's folder, or models:/NAME@ALIAS
  optimizer: {lr: 1.0e-5}
dpo:
  batch_size: 8                   # pairs
  max_num_steps: 20
  reference_policy_kl_penalty: 0.1   # beta
data:
  train: train.jsonl              # one JSON object per line, with a prompt, a chosen and a rejected reply
  validation: validation.jsonl
  system_prompt: Answer briefly.
