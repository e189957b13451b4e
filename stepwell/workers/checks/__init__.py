"""Preflight checks, which run before any worker starts so that bad input is refused at once."""
