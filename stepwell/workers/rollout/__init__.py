"""Generation: conversations, over the `transformers` and `vllm` backends."""
