"""Kills and freezes the processes of real runs at random moments. Each run must end as its clean twin does."""
