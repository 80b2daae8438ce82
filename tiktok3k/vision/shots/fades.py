"""Detection of fades to and from blank frames. A shot is the frames between two cuts."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from tiktok3k.sequences import find_true_runs
from tiktok3k.vision.shots.spans import BASE_PADDING_FRAMES, Span, find_enclosing_span, fit_ramp

MAX_FADE_S = 2.5

_MAX_STATIC_PIXEL_RANGE = 8
"""A pixel is static if it varies by at most this many gray levels over the whole video."""
_DYNAMIC_FRACTION_THRESHOLD = 0.2
"""Contrast ignores static pixels only if the fraction of other pixels exceeds this."""
_DYNAMIC_EROSION_KERNEL = np.ones((3, 3), np.uint8)
_FADE_PADDING_DIVISOR = 5
_MAX_FIRST_STEP_FRACTION = 0.6
"""If the first frame after a blank one exceeds this fraction of the median contrast rise, it is a cut."""


def compute_contrast(thumbnails: np.ndarray) -> np.ndarray:
    """Return each frame's range from the 1st to the 99th percentile, ignoring letterbox and static pixels."""
    is_dynamic = np.ptp(thumbnails, axis=0) > _MAX_STATIC_PIXEL_RANGE
    is_dynamic = cv2.erode(is_dynamic.astype(np.uint8), _DYNAMIC_EROSION_KERNEL) > 0
    if is_dynamic.mean() > _DYNAMIC_FRACTION_THRESHOLD:
        levels = thumbnails[:, is_dynamic]
    else:
        levels = thumbnails.reshape(len(thumbnails), -1)
    levels = np.sort(levels, axis=1, kind="stable")
    outlier_count = levels.shape[1] // 100
    return levels[:, -1 - outlier_count].astype(np.float32) - levels[:, outlier_count]


def detect_fades(
    contrast: np.ndarray, is_blank: np.ndarray, cuts: Sequence[int], fps: float
) -> Iterator[Span]:
    """Yield each run of blank frames, extended by its fade-out and fade-in but not across any of `cuts`."""
    max_length = round(MAX_FADE_S * fps)
    for start, end in find_true_runs(is_blank):
        shot_start, shot_end = find_enclosing_span(cuts, start - 1, end, len(contrast))
        fade_out = contrast[max(shot_start, start - max_length) : start + 1]
        fade_in = contrast[end - 1 : min(shot_end, end + max_length)]
        yield start - _count_fade_frames(fade_out[::-1]), end + _count_fade_frames(fade_in)


def _count_fade_frames(contrast: np.ndarray) -> int:
    """Return the padded length of the fade-in that follows the blank frame at index 0."""
    if len(contrast) < 3:
        return 0
    if contrast[1] - contrast[0] > _MAX_FIRST_STEP_FRACTION * (np.median(contrast[1:]) - contrast[0]):
        return 0
    _, length = fit_ramp(contrast, start_count=1)
    if length == 1:
        return 0
    return min(length + BASE_PADDING_FRAMES + length // _FADE_PADDING_DIVISOR, len(contrast) - 1)
