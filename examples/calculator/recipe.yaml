# Tool calling: stepwell train examples/calculator/recipe.yaml
# It needs a model that sometimes calls tools already.
policy:
  model_name: Qwen/Qwen2.5-0.5B-Instruct
  generation: {max_new_tokens: 64}
grpo: {max_rollout_turns: 3}
data:
  train: problems.jsonl
  split_validation_size: 8
  system_prompt: Put the final answer in \boxed{}.
env:
  tools: ["tools.py:calculate"]
  rewards: [math]
