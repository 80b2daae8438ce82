"""Classifies what a segment (a time span of a video) shows, from its image embedding and its poses."""
