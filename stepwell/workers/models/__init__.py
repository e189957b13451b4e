"""Running a transformers model: what the torch trainer and the transformers generator share."""
