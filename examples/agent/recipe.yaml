# Trains an agent through the endpoint: stepwell train examples/agent/recipe.yaml
name: agent
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 12}
grpo: {num_prompts_per_step: 4, num_generations_per_prompt: 8, max_num_steps: 40, val_period: 10}
data: {train: train.jsonl, validation: validation.jsonl}
env:
  agent: agent.py:run
  max_concurrency: 32
  rewards:
    - {function: "rewards.py:correct", weight: 0.7}    # the first reward measures accuracy
    - {function: "rewards.py:looked_up", weight: 0.3}
