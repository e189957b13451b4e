# A game of several turns: stepwell train examples/game/recipe.yaml
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 6}
grpo: {max_rollout_turns: 3, max_num_steps: 20, num_prompts_per_step: 2, val_num_generations_per_prompt: 16}
data: {train: prompts.jsonl, validation: prompts.jsonl, system_prompt: Answer briefly.}
env:
  environment: game.py:GuessTheNumber
  rewards: [environment]          # the sum of what `step` gave
