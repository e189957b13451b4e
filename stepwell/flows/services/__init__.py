"""The Prefect and MLflow servers that stepwell starts itself."""
