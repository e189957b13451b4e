"""Generation backends. They know nothing of Ray, Prefect, retries or GRPO."""
