# The quick start's task, taught by pairs: the right age is chosen over another person's. A few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
dpo:
  batch_size: 8
  max_num_steps: 20
  max_val_samples: 64
data:
  train: ages-pairs
  validation: auto
  system_prompt: Answer briefly.
