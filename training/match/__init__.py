"""Pose similarity between two dance videos."""
