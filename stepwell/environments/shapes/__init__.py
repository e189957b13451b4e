"""Reads the many shapes of SFT and DPO rows as an `Example`."""
