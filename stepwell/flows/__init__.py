"""Prefect flows, their deployments and the local services."""
