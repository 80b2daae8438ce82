"""Downloads and analyzes videos, and filters their segments into a table of single-dancer clips."""
