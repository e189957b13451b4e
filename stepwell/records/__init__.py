"""What a run keeps: the journal, its checkpoints, and their view in MLflow."""
