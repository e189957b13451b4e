# Teaches the right answer from the verifier alone. The pipeline replaces the model with the SFT stage's.
defaults: task.yaml
name: ages
policy:
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 12, temperature: 1.0}
grpo: {num_prompts_per_step: 16, num_generations_per_prompt: 4, max_num_steps: 24, max_val_samples: 64}
data: {train: ages, validation: auto}
env:
  rewards:                                    # the quick start's; the first is the accuracy
    - {function: ages, weight: 0.6}           # the right number, alone, and the reply ends by itself
    - {function: ages_partial, weight: 0.4}   # credit for coming close
checkpointing: {save_period: 12}
