"""MLflow as a view of the journal. It is imported on first use, because that takes seconds."""
