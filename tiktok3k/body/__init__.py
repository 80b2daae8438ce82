"""Keypoint and body-part definitions, a simple 3D model of the body, and their rendering."""
