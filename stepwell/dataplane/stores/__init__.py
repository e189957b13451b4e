"""Stores move bytes and know nothing of rollouts."""
