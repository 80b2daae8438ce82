"""Decides whether aligned frames are the same footage or only similar motion.

The frames are 8x8 grayscale thumbnails at 12 per second. The motion correlation is that of the two videos'
frame differences, and the background correlation that of their mean frames. `pose_error` is the distance
between the dancers' joints, relative to how far they move. The framing correlation is that of the full
frames, near 1 without a crop. Samples are points in the image region that both videos show.
"""

import numpy as np

from curation.measure.measurements import FINGERPRINT_HZ
from curation.select.duplicates.alignment import (
    LAG_FRAMES,
    AlignedFrames,
    compute_frame_differences,
    correlate_images,
)
from curation.select.duplicates.geometry import GRID_SIZE

MIN_MOTION_CORRELATIONS = {3.0: 0.9, 4.0: 0.8, 6.0: 0.7}
"""By seconds of motion, interpolated linearly. Shorter matches are rejected."""
STRONG_MOTION_CORRELATION = 0.88
CONCLUSIVE_MOTION_CORRELATION = 0.92
"""No threshold is raised above this."""

MAX_SAME_POSE_ERROR = 0.4
SAME_POSE_ADJUSTMENT = -0.1
"""Added to the threshold. A crop lowers the correlation most for a small dancer, whose pose still agrees."""
MIN_DIFFERENT_POSE_ERROR = 0.8

SAME_FRAMING_CORRELATION = 0.99
"""Without a crop, only a strong correlation rules out another recording from the same camera position."""

REPETITION_MARGIN = 0.15
"""How much better the videos must match each other than they match themselves at another time."""
MIN_REPETITION_OVERLAP_FRAMES = 2 * FINGERPRINT_HZ

SAME_BACKGROUND_CORRELATION = 0.92
MIN_BACKGROUND_CORRELATION = 0.8
"""Between these two, as under a large watermark, the motion correlation must be strong."""
MIN_UNEDITED_MOTION_CORRELATION = 0.85
BACKGROUND_WINDOW_FRAMES = 4 * FINGERPRINT_HZ

WHITENING_RIDGE = 0.1
"""As a fraction of the total variance."""


def is_same_footage(frames: AlignedFrames, pose_error: float | None) -> bool:
    """Return whether the frame differences correlate as highly as the rest of the evidence requires."""
    # [video, frame_count, samples]
    differences = np.stack(compute_frame_differences(frames.first, frames.second))
    # Static frames add nothing to the sum. The duration is that in the slower video: `slope` is the number of
    # frames of the second video per frame of the first.
    motion_s = (
        (np.vdot(differences, differences) / 2 + LAG_FRAMES) * max(frames.alignment.slope, 1) / FINGERPRINT_HZ
    )
    background_correlation = _correlate_backgrounds(frames)
    if motion_s < min(MIN_MOTION_CORRELATIONS) or background_correlation < MIN_BACKGROUND_CORRELATION:
        return False

    differences = _whiten_differences(differences)
    threshold = np.interp(motion_s, list(MIN_MOTION_CORRELATIONS), list(MIN_MOTION_CORRELATIONS.values()))
    has_same_pose = pose_error is not None and pose_error <= MAX_SAME_POSE_ERROR
    if has_same_pose:
        threshold += SAME_POSE_ADJUSTMENT
    has_same_framing = frames.full_frame_correlation >= SAME_FRAMING_CORRELATION
    if has_same_framing or background_correlation < SAME_BACKGROUND_CORRELATION:
        threshold = max(threshold, STRONG_MOTION_CORRELATION + has_same_pose * SAME_POSE_ADJUSTMENT / 2)
    threshold = max(threshold, _compute_max_autocorrelation(differences) + REPETITION_MARGIN)
    if pose_error is not None and pose_error >= MIN_DIFFERENT_POSE_ERROR:
        threshold = CONCLUSIVE_MOTION_CORRELATION
    return bool(_correlate_differences(differences) >= min(threshold, CONCLUSIVE_MOTION_CORRELATION))


def have_different_backgrounds(frames: AlignedFrames) -> bool:
    """Return whether an apparent unedited duplicate is the same choreography in another room."""
    if _correlate_backgrounds(frames) >= SAME_BACKGROUND_CORRELATION:
        return False
    differences = _whiten_differences(np.stack(compute_frame_differences(frames.first, frames.second)))
    return _correlate_differences(differences) < MIN_UNEDITED_MOTION_CORRELATION


def _correlate_differences(differences: np.ndarray) -> float:
    first, second = differences
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))


def _correlate_backgrounds(frames: AlignedFrames) -> float:
    """Correlate temporal means without their row and column means, which are alike in most rooms."""
    window_count = max(len(frames.first) // BACKGROUND_WINDOW_FRAMES, 1)
    windows = np.array_split(np.stack([frames.first, frames.second]), window_count, axis=1)
    images = np.stack([window.mean(1) for window in windows], 1).reshape(2, -1, GRID_SIZE, GRID_SIZE)
    for axis in (2, 3):
        images -= images.mean(axis, keepdims=True)
    return float(np.median(correlate_images(*images.reshape(2, window_count, -1))))


def _whiten_differences(differences: np.ndarray) -> np.ndarray:
    """Reduce the weight of dominant components, such as a flashing light or a bounce on the beat."""
    rows = differences.reshape(-1, differences.shape[-1])
    variances, components = np.linalg.eigh(rows.T @ rows)
    return differences @ (components / np.sqrt(variances + WHITENING_RIDGE * variances.sum() + 1e-6))


def _compute_max_autocorrelation(differences: np.ndarray) -> float:
    """Return the highest autocorrelation of `differences` [2, frame_count, samples] past the lag-0 peak."""
    frame_count = differences.shape[1]
    power = (np.abs(np.fft.rfft(differences, 2 * frame_count, axis=1)) ** 2).sum((0, 2))
    sums = np.fft.irfft(power)[:frame_count]
    energy = np.vecdot(differences, differences).sum(0)
    correlations = sums / (np.sqrt(energy.cumsum() * energy[::-1].cumsum())[::-1] + 1e-6)
    correlations = correlations[: max(frame_count - max(MIN_REPETITION_OVERLAP_FRAMES, frame_count // 3), 0)]
    is_past_peak = np.logical_or.accumulate(np.diff(correlations, prepend=np.inf) > 0)
    return float(correlations[is_past_peak].max(initial=0))
