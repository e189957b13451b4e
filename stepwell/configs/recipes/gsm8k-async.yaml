# gsm8k-1gpu on two GPUs of 24 GB or more: one generates while the other trains. Never run.
# For its memory: stepwell plan gsm8k-async --gpus 2 --gpu-memory 24
defaults: gsm8k-1gpu
policy:
  generation:
    vllm_cfg: {gpu_memory_utilization: 0.85}
grpo:
  async_grpo: {enabled: true}
