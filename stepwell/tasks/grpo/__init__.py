"""GRPO and its variants, on the driver. Its loss is in `workers/training/objectives/grpo.py`."""
