"""Exports a dataset in formats that other tools read. Each format is an `Exporter` plugin."""
