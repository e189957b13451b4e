# GSM8K on one GPU of 24 GB or more, where trainer and vLLM take turns. Never run: the figures are arithmetic.
#   training:    0.49 B x 16 bytes = 7.9 GB, 2.0 for bf16 copies and CUDA, 0.5 of logits, and 3.0 of activations
#                (34 bytes x 4,096 tokens x 896 hidden x 24 layers): 13.4 GB
#   generating:  0.6 x 24 GB = 14.4 GB, of which 1.0 is weights; 256 replies of 1,024 tokens x 12 KB need 3.2
#   main memory: the 5.9 GB of weights and moments, and vLLM's 1.0, wait there in turn
defaults: gsm8k
policy:
  model_name: Qwen/Qwen2.5-0.5B-Instruct
  max_total_sequence_length: 1024
  train_mb_tokens: 4096
  optimizer: {lr: 1.0e-6}
  generation: {backend: vllm, max_new_tokens: 512, batch_size: 256}
grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 8
  max_num_steps: 300
  val_period: 20
  max_val_samples: null
loss_fn: {truncated_importance_sampling_ratio: 2.0}
checkpointing: {save_period: 20}
