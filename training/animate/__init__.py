"""Inference: animates a reference image with poses from another (driving) video, or from a text prompt."""
