"""Datasets, prompts and rewards."""
