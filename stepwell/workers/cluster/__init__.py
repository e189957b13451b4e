"""The driver's side of the workers: Ray, placement, typed handles, heartbeats and replacements."""
