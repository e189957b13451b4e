"""Moving weights: from the trainer's shards to the generators, and between a GPU and the host."""
