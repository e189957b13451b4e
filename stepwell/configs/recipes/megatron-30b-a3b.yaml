# math-8gpu with Qwen3-30B-A3B on Megatron, for 4 nodes, each with 8 GPUs of 80 GB and about 240 GiB of main memory.
# Never run. For its memory: stepwell plan megatron-30b-a3b --gpus 32 --gpu-memory 80
defaults: math-8gpu
policy:
  model_name: Qwen/Qwen3-30B-A3B
  backend: megatron
  parallel: {data: 16, expert: 8, pipeline: 2}
  activation_checkpointing: true
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
  generation:
    vllm_cfg: {tensor_parallel_size: 4}
cluster: {num_nodes: 4}
