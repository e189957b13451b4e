# Teaches a small chat model to answer with one number and stop. A few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 12, temperature: 1.0}
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 30
  max_val_samples: 64
data:
  train: ages
  validation: auto
  system_prompt: Answer briefly.
env:
  rewards:
    - {function: ages, weight: 0.6}           # the right number, alone, and the reply ends by itself
    - {function: ages_partial, weight: 0.4}   # credit for coming close, for a surer start
