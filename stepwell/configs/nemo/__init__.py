"""Translates NeMo RL's GRPO recipes."""
