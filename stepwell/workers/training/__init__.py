"""Training: the update, the objectives, weight transfer and export, over the `torch` and `megatron` backends."""
