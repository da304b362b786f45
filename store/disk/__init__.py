"""Claim a run's folder, and write and read a Zarr store, with receipts that show it whole."""
