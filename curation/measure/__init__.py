"""Decodes each source (input video) once, and stores the per-frame analysis that clips are selected from."""
