"""Pure functions: no clock, no file and no global random state."""
