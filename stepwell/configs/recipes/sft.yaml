# The quick start's task, taught by example. A few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 5.0e-5}
  generation: {max_new_tokens: 12}
sft:
  batch_size: 8
  max_num_steps: 20
  max_val_samples: 64
data:
  train: ages
  validation: auto
  system_prompt: Answer briefly.
env:
  rewards: [ages]   # only for validation/accuracy; without it, no reply is sampled
