# gsm8k-1gpu on two GPUs of 24 GB or more: one generates while the other trains. Never run.
#   trainer:    13.4 GB, as there
#   generator:  0.85 x 24 GB = 20.4 GB, which leaves room for the 64 MiB buckets and the 0.3 GB embedding in transit
defaults: gsm8k-1gpu
policy:
  generation:
    weight_sync: collective
    vllm_cfg: {gpu_memory_utilization: 0.85}
grpo:
  async_grpo: {enabled: true}
