"""The Prefect and MLflow servers and the runner that stepwell starts itself."""
