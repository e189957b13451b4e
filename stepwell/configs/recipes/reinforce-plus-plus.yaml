# REINFORCE++ (Hu et al., 2025): the KL term comes off each token's advantage, and those are whitened.
# Build on it with `defaults: [YOUR_TASK, reinforce-plus-plus]`.
grpo:
  adv_estimator: {name: reinforce_plus_plus}
loss_fn: {use_kl_in_reward: true, reference_policy_kl_penalty: 0.01, reference_policy_kl_type: k1}
