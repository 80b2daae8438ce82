"""Logging, progress, timings and profiles."""
