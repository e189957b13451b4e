"""Finding, checking and running a transformers model: what training and rollout share."""
