"""Moves rollouts and weights between workers, so that tasks pass only metadata."""
