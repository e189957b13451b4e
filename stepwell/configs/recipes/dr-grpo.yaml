# Dr. GRPO (Liu et al., 2025): no division by the group's spread, nor by the replies' lengths.
# Build on it with `defaults: [YOUR_TASK, dr-grpo]`.
grpo:
  adv_estimator: {name: grpo, normalize_rewards: false}
loss_fn:
  tokens_per_reply: ${policy.generation.max_new_tokens}
