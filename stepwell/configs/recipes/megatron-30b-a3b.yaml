# math-8gpu with Qwen3-30B-A3B on Megatron, for 4 nodes of 8 GPUs of 80 GB. Never run: the figures are arithmetic.
#   training:    29 B of experts / (expert 8 x pipeline 2) x (6 + 12 / 2 copies) bytes = 22 GB, 5 for the other
#                1.5 B, and 5 of recomputed activations
#   generating:  per GPU of a replica of 4: 15 GB of weights; 128 replies of 4,096 tokens x 98 KB / 4 need 13
defaults: math-8gpu
policy:
  model_name: Qwen/Qwen3-30B-A3B
  backend: megatron
  parallel: {data: 16, expert: 8, pipeline: 2}
  activation_checkpointing: true
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
  generation:
    replicas: 8
    vllm_cfg: {tensor_parallel_size: 4}
cluster: {num_nodes: 4}
