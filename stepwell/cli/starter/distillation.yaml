# Check it:  stepwell check recipe.yaml
# Train it:  stepwell train recipe.yaml
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id, a model's or a run's folder, or models:/NAME@ALIAS
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 12, temperature: 1.0}
distillation:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct      # it must have the policy's tokenizer
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 1
  max_num_steps: 20
data:
  train: train.jsonl              # one JSON object per line, with a prompt
  validation: validation.jsonl
  system_prompt: Answer briefly.
