"""Keeps the two UIs in step with a run, without ever holding it up."""
