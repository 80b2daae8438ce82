"""Computes download batch sizes for `tiktok3k ingest --target N`, which stops at N clips.

Clips are cut from the downloaded videos, and only those that pass the quality filters count.
"""

import math

MAX_FIRST_BATCH_SIZE = 16
"""A later batch at most doubles the number of videos, from which the clips per video are estimated."""
_MIN_MISSING_FRACTION = 0.01
"""All clips are filtered again after each batch, so a batch aims for at least this fraction of the target."""


def compute_batch_size(target_count: int, clip_count: int, video_count: int) -> int:
    """Return how many URLs to download next, given that `video_count` videos gave `clip_count` clips."""
    if clip_count >= target_count:
        return 0
    missing_count = max(target_count - clip_count, _MIN_MISSING_FRACTION * target_count)
    expected_size = math.ceil(missing_count * (video_count + 1) / (clip_count + 1))
    return min(expected_size, max(video_count, MAX_FIRST_BATCH_SIZE))
