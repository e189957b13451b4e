"""One Prefect task per phase of a step. A task is a few lines that call workers."""
