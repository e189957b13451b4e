# Check it:  stepwell check recipe.yaml
# Train it:  stepwell train recipe.yaml
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id, a model's or a run's folder, or models:/NAME@ALIAS
  optimizer: {lr: 5.0e-5}
sft:
  batch_size: 8
  max_num_steps: 20
data:
  train: train.jsonl              # one JSON object per line, with `messages`; the assistant's are trained on
  validation: validation.jsonl
  system_prompt: Answer briefly.
