# RLOO (Ahmadian et al., 2024): REINFORCE, with the mean of the group's other replies as the baseline.
# Build on it with `defaults: [YOUR_TASK, rloo]`.
grpo:
  adv_estimator: {name: grpo, use_leave_one_out_baseline: true, normalize_rewards: false}
loss_fn:
  disable_ppo_ratio: true
  tokens_per_reply: ${policy.generation.max_new_tokens}
