# Competition maths (DeepScaleR; Luo et al., 2025) on 8 GPUs of 40 GB or more, colocated. Never run.
# For its memory: stepwell plan math-8gpu --gpus 8 --gpu-memory 40
policy:
  model_name: Qwen/Qwen2.5-Math-1.5B-Instruct
  max_total_sequence_length: 4096
  train_mb_tokens: 8192
  optimizer: {lr: 1.0e-6}
  parallel: {data: 8}
  generation:
    backend: vllm
    max_new_tokens: 3072
    vllm_cfg: {gpu_memory_utilization: 0.7}
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  max_num_steps: 500
  val_period: 20
loss_fn: {truncated_importance_sampling_ratio: 2.0}
data:
  train: agentica-org/DeepScaleR-Preview-Dataset
  validation: HuggingFaceH4/MATH-500
  system_prompt: Solve the problem step by step. Put the final answer in \boxed{}.
env:
  rewards: [math]
  num_workers: 8
checkpointing: {save_period: 20}
cluster: {num_nodes: 1, gpus_per_node: 8}
