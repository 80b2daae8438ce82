"""Atomic writes, hashes, leases (expiring locks) and CSV files, independent of the dataset format."""
