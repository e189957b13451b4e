# DAPO (Yu et al., 2025): a higher upper clip, dynamic sampling, and a soft penalty on long replies.
# Build on it with `defaults: [YOUR_TASK, dapo]`.
grpo:
  use_dynamic_sampling: true
  reward_shaping: {enabled: true}
loss_fn: {ratio_clip_max: 0.28, ratio_clip_c: 10.0, token_level_loss: true}
