"""Tool calls in each model's own format: reading them from replies, and writing them and their results into prompts."""
