"""Which recipe keys a resumed run may change, and which decide a validation's result. Entries are prefixes."""

# These only decide what fits where. They change rounding, so a run that changes them is inexact.
ROUNDING = (
    "policy.train_mb_tokens",
    "policy.logprob_chunk_size",
    "policy.cpu_offload",
    "policy.parallel.",
    "policy.generation.batch_size",
    "policy.generation.replicas",
    "policy.generation.vllm_cfg.",
)
# These may change on resume. A new setting counts as affecting training until it is listed.
OPERATIONAL = (
    "name",
    "checkpointing.",
    "cluster.",
    "data_plane.",
    "logger.",
    "recovery.",
    "schedule.",
    "grpo.val_",
    "grpo.max_val_samples",
    "grpo.async_grpo.max_trajectory_age_steps",
    "grpo.stop_at_validation_",
    "env.num_workers",
    "env.timeout_s",
    "env.endpoint.",
    "env.max_concurrency",
    "env.tool_timeout_s",
    "env.episode_timeout_s",
    "env.try_rewards",
    "policy.generation.colocated.",
    "policy.generation.weight_sync",
    "policy.activation_checkpointing",
    *ROUNDING,
)
# These may be raised on resume, or removed.
MAY_GROW = ("grpo.max_num_steps", "grpo.max_num_epochs")
# Two validations can be compared only if these are the same. Stored digests depend on the list.
DECIDE_VALIDATION = (
    "data.",
    "env.",
    "extra.",
    "grpo.seed",
    "grpo.max_rollout_turns",
    "policy.generation.",
    "policy.max_total_sequence_length",
    "policy.tokenizer.",
)
