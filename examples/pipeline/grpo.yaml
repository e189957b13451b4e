# Teaches the right answer from the verifier alone. The pipeline replaces the model with the SFT stage's.
defaults: task.yaml
name: ages
policy:
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 12, temperature: 1.0}
grpo: {num_prompts_per_step: 8, num_generations_per_prompt: 8, max_num_steps: 30, max_val_samples: 64}
data: {train: ages, validation: auto}
env:
  rewards: [ages]
