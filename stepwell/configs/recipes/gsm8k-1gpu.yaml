# GSM8K on one GPU of 24 GB or more, which trainer and vLLM share. Any further GPUs get generators. Never run.
# For its memory: stepwell plan gsm8k-1gpu --gpus 1 --gpu-memory 24
defaults: gsm8k
policy:
  model_name: Qwen/Qwen2.5-0.5B-Instruct
  max_total_sequence_length: 1024
  train_mb_tokens: 4096
  optimizer: {lr: 1.0e-6}
  generation: {backend: vllm, max_new_tokens: 512}
grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 8
  max_num_steps: 300
  val_period: 20
  max_val_samples: null
loss_fn: {truncated_importance_sampling_ratio: 2.0}
checkpointing: {save_period: 20}
