"""`stepwell doctor`: tries a machine and its backends. Its trials of the backends need no Ray, Prefect or MLflow."""
