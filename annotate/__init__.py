"""Predicts keypoints, body parts, depth and normals of video clips, and writes WebDataset tar files."""
