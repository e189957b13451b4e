"""Recipes: their pydantic models, the YAML loader and the shipped files."""
