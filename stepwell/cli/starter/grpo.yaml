# Check it:  stepwell check recipe.yaml
# Train it:  stepwell train recipe.yaml
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id, a folder or models:/NAME@ALIAS
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 12, temperature: 1.0}
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 30
data:
  train: train.jsonl              # one JSON object per line, with a prompt and an answer
  validation: validation.jsonl
  system_prompt: Answer briefly.
env:
  rewards:                        # a weighted sum; the first is also the validation accuracy
    - {function: "rewards.py:correct", weight: 0.6}
    - {function: "rewards.py:close", weight: 0.4}
