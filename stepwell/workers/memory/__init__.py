"""Predicts a run's GPU and host memory from the model's config. Only `reader` imports torch."""
