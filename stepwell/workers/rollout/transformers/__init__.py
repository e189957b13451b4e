"""Generation with a transformers model and a decoding loop of our own."""
