# Distils a larger chat model into a smaller one, with no rewards. A few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 3.0e-5}
  generation: {max_new_tokens: 16}
distillation:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 4   # one is enough, but replies that share a prompt cost less
  max_num_steps: 16
  val_period: 4
  max_val_samples: 32
  val_num_generations_per_prompt: 2
data:
  train: ages
  validation: auto
  system_prompt: Answer briefly.
checkpointing: {save_period: 16}
