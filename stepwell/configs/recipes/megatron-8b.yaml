# math-8gpu with Qwen3-8B on Megatron, for 8 GPUs of 80 GB and about 240 GiB of main memory. Never run.
# For its memory: stepwell plan megatron-8b --gpus 8 --gpu-memory 80
defaults: math-8gpu
policy:
  model_name: Qwen/Qwen3-8B
  backend: megatron
  parallel: {data: 2, tensor: 2, pipeline: 2, sequence: true}
  activation_checkpointing: true
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
