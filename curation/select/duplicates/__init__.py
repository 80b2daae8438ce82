"""Finds videos that show the same footage, by comparing their fingerprints.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second.
"""
