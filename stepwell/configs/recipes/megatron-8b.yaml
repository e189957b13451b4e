# math-8gpu with Qwen3-8B on Megatron, for 8 GPUs of 80 GB. Never run: the figures are arithmetic.
#   training:    8.2 B / (tensor 2 x pipeline 2) x (6 + 12 / data 2) bytes = 25 GB, and 5 of recomputed activations
#   generating:  0.7 x 80 GB = 56 GB, of which 16 is weights; 64 replies of 4,096 tokens x 147 KB need 39
defaults: math-8gpu
policy:
  model_name: Qwen/Qwen3-8B
  backend: megatron
  parallel: {data: 2, tensor: 2, pipeline: 2, sequence: true}
  activation_checkpointing: true
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
  generation: {batch_size: 64}
