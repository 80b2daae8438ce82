"""Detection of transient occlusions (flashes, blackouts, a hand over the lens), which are not cuts.

Texture is the high-pass image divided by its local contrast. Its energy drops when the lens is covered.
"""

import cv2
import numpy as np

from tiktok3k.sequences import build_sliding_windows, find_true_runs
from tiktok3k.vision.shots.optical_flow import apply_high_pass

MAX_OCCLUSION_S = 0.8

# Hysteresis thresholds on texture energy, relative to its maximum within `MAX_OCCLUSION_S`.
_WEAK_DROP_THRESHOLD = 0.75
_STRONG_DROP_THRESHOLD = 0.55
_SAME_SCENE_THRESHOLD = 0.4
"""The high-pass correlation above which the frames before and after an occlusion show one scene."""
# A frame of a fade has reduced contrast relative to the unoccluded frame, and still correlates with it.
_MIN_FADE_CONTRAST_RATIO, _MAX_FADE_CONTRAST_RATIO = 0.1, 0.8
_FADE_CORRELATION_THRESHOLD = 0.85
_MIN_FADE_FRAME_COUNT = 4


def detect_transient_occlusions(
    thumbnails: np.ndarray, texture_energy: np.ndarray, is_blank: np.ndarray, fps: float
) -> np.ndarray:
    """Find short drops in texture energy after which the same scene is visible again.

    Args:
        thumbnails: Grayscale, uint8 [frame_count, height, width].
        texture_energy: [frame_count], the mean square of `FrameFeatures.texture`.
        is_blank: bool [frame_count].
        fps: The video's frame rate.

    Returns:
        bool [frame_count], true in each occlusion and for one frame before it and two after it.
    """
    max_length = max(1, round(MAX_OCCLUSION_S * fps))
    peak_energy = build_sliding_windows(texture_energy, max_length).max(-1)
    is_occluded = np.zeros(len(thumbnails), bool)
    for start, end in find_true_runs(texture_energy < _WEAK_DROP_THRESHOLD * peak_energy):
        before_index, after_index = start - 2, end + 1  # the adjacent frames may be partly occluded
        is_inside_video = before_index >= 0 and after_index < len(thumbnails)
        if end - start > max_length or not is_inside_video or is_blank[after_index]:
            continue
        before, after = thumbnails[before_index], thumbnails[after_index]
        is_strong_drop = (texture_energy[start:end] < _STRONG_DROP_THRESHOLD * peak_energy[start:end]).any()
        correlation = _compute_correlation(apply_high_pass(before), apply_high_pass(after))
        if is_strong_drop and correlation > _SAME_SCENE_THRESHOLD:
            is_fade_to_blank = is_blank[start:end].any() and _is_fade(before, thumbnails[start:end])
            if not is_fade_to_blank:
                is_occluded[before_index + 1 : after_index + 1] = True
    return is_occluded


def _is_fade(reference: np.ndarray, frames: np.ndarray) -> bool:
    """Return whether several of `frames` are `reference` with uniformly reduced contrast."""
    fade_frame_count = sum(
        _compute_correlation(reference, frame) > _FADE_CORRELATION_THRESHOLD
        for frame in frames
        if _MIN_FADE_CONTRAST_RATIO < frame.std() / (reference.std() + 1e-6) < _MAX_FADE_CONTRAST_RATIO
    )
    return fade_frame_count >= _MIN_FADE_FRAME_COUNT


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED).item()
