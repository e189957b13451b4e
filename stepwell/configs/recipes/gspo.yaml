# GSPO (Zheng et al., 2025): one ratio for a whole reply. It binds only with policy.train_global_batch_size.
# Build on it with `defaults: [YOUR_TASK, gspo]`.
loss_fn: {sequence_level_importance_ratios: true, token_level_loss: false, ratio_clip_min: 3.0e-4, ratio_clip_max: 4.0e-4}
