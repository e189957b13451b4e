# An OpenEnv environment. Start its server, which has Python packages of its own, and then train:
#   uv run --no-project --with 'openenv>=0.10,<0.11' python examples/openenv/server.py &
#   stepwell train examples/openenv/recipe.yaml
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 6}
grpo: {max_rollout_turns: 3, max_num_steps: 20, num_prompts_per_step: 2}
data: {train: tasks.jsonl, split_validation_size: 4, system_prompt: Answer briefly.}
env:
  agent: agent.py:play
  rewards: [environment]          # the number that `play` returned
