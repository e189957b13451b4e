# Tools from an MCP server: stepwell train examples/mcp/recipe.yaml
# It needs the `mcp` extra, and a model that sometimes calls tools already.
policy:
  model_name: Qwen/Qwen2.5-0.5B-Instruct
  generation: {max_new_tokens: 64}
grpo: {max_rollout_turns: 3}
data:
  train: questions.jsonl
  split_validation_size: 8
  system_prompt: Put the final answer in \boxed{}.
env:
  mcp_servers:
    warehouse: {command: [python, server.py]}
  tool_timeout_s: 30
  rewards: [math]
