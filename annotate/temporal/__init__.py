"""Temporal smoothing and alignment of per-frame annotations."""
