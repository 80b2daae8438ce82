"""Compares the pose and the torso color of the dancers in two aligned videos.

Frame indices refer to the videos resampled to `FINGERPRINT_HZ` (12) frames per second. A track is a dancer's
poses and torso colors over time. Luma is a color's brightness, and chroma is its difference from gray.
"""

from typing import NamedTuple

import numpy as np

from curation.measure.measurements import FINGERPRINT_HZ, DancerTrack
from curation.select.duplicates.alignment import AlignedFrames, Alignment
from curation.select.duplicates.sampling import interpolate_frames
from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, XY_COLUMNS
from tiktok3k.vision.landmarks import LIMB_JOINT_INDICES

MIN_KEYPOINT_CONFIDENCE = 0.8
MIN_KEYPOINT_SAMPLE_COUNT = 100
MIN_DETECTED_FRACTION = 1 / 3
"""Where the pose is found less often, as in handstands, it and the sampled torso color are unreliable."""
MIN_CHROMA = 30
"""In RGB levels. A color that is closer to gray has no reliable hue."""
MIN_HUE_COSINE = 0.5
MAX_HUE_DISTANCE = 45
"""In RGB levels: the less saturated color's distance from the hue of the other."""
MAX_LUMA_DIFFERENCE = 35
LUMA_EXTRAPOLATION_TOLERANCE = 0.25
"""Added tolerance per unit of |torso luma - image mean|, since a filter's tone curve is not linear."""

# The columns of the array that `_sample_track` interpolates.
_JOINT_COLUMNS, _COLOR_COLUMNS, _DETECTED_COLUMN = slice(-4), slice(-4, -1), -1
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


class _Samples(NamedTuple):
    keypoints: np.ndarray
    """[frame_count, joints, left and right, 3]."""
    colors: np.ndarray
    """[frame_count, 3]."""
    is_detected: np.ndarray


def compute_pose_error(alignment: Alignment, first: DancerTrack, second: DancerTrack) -> float | None:
    """Return the distance between the dancers' joints, relative to how far the joints move.

    Each axis is fitted with a scale and an offset first, which removes crop, zoom and mirroring. The result
    is None if too few joints are visible in both videos, as for a removed video, which has no track.
    """
    a, b = _sample_track(first, alignment.first_indices), _sample_track(second, alignment.second_indices)
    if (a.is_detected & b.is_detected).mean() < MIN_DETECTED_FRACTION:
        return None
    errors = [_compute_fit_error(a.keypoints, points) for points in (b.keypoints, b.keypoints[:, :, ::-1])]
    return min((error for error in errors if error is not None), default=None)


def have_different_colors(frames: AlignedFrames, first: DancerTrack, second: DancerTrack) -> bool:
    """Return whether the torsos differ by more than a color filter explains; False if either is unknown."""
    a = _sample_track(first, frames.alignment.first_indices)
    b = _sample_track(second, frames.alignment.second_indices)
    if (is_detected := a.is_detected & b.is_detected).mean() < MIN_DETECTED_FRACTION:
        return False
    colors = np.stack([a.colors[is_detected], b.colors[is_detected]])  # [video, frame_count, 3]
    return _have_different_hues(np.median(colors, axis=1)) or _have_different_lumas(colors, frames)


def _sample_track(track: DancerTrack, frame_indices: np.ndarray) -> _Samples:
    if len(track.times_s) < 2:
        keypoints = np.zeros((len(frame_indices), *LIMB_JOINT_INDICES.shape, 3))
        return _Samples(keypoints, np.zeros((len(frame_indices), 3)), np.zeros(len(frame_indices), bool))
    positions = np.interp(
        (frame_indices + 0.5) / FINGERPRINT_HZ, track.times_s, np.arange(len(track.times_s))
    )
    joints = track.keypoints[:, LIMB_JOINT_INDICES].reshape(len(track.times_s), -1).astype(np.float32)
    is_detected = joints.any(1, keepdims=True)
    samples = interpolate_frames(np.hstack([joints, track.colors, is_detected]), positions)
    keypoints = samples[:, _JOINT_COLUMNS].reshape(len(frame_indices), *LIMB_JOINT_INDICES.shape, 3)
    return _Samples(keypoints, samples[:, _COLOR_COLUMNS], samples[:, _DETECTED_COLUMN] == 1)


def _compute_fit_error(first: np.ndarray, second: np.ndarray) -> float | None:
    is_visible = (
        np.minimum(first[..., CONFIDENCE_COLUMN], second[..., CONFIDENCE_COLUMN]) >= MIN_KEYPOINT_CONFIDENCE
    )
    if np.count_nonzero(is_visible) < MIN_KEYPOINT_SAMPLE_COUNT:
        return None
    first_xy, second_xy = first[is_visible][:, XY_COLUMNS], second[is_visible][:, XY_COLUMNS]
    a, b = (points - points.mean(0) for points in (first_xy, second_xy))
    residuals = a - b * (a * b).sum(0) / ((b * b).sum(0) + 1e-9)
    mean_pose = (first * is_visible[..., None]).sum(0) / np.maximum(is_visible.sum(0), 1)[..., None]
    displacements = (first - mean_pose)[is_visible][:, XY_COLUMNS]
    return float(np.median(np.hypot(*residuals.T)) / (np.median(np.hypot(*displacements.T)) + 1e-9))


def _have_different_hues(colors: np.ndarray) -> bool:
    chromas = colors - colors.mean(1, keepdims=True)
    saturations = np.linalg.norm(chromas, axis=1)
    if saturations.min() < MIN_CHROMA:
        return False
    cosine = min(chromas[0] @ chromas[1] / saturations.prod(), 1)
    return bool(cosine <= MIN_HUE_COSINE or saturations.min() * np.sqrt(1 - cosine**2) > MAX_HUE_DISTANCE)


def _have_different_lumas(colors: np.ndarray, frames: AlignedFrames) -> bool:
    """Compare the torsos after equalizing the brightness and the contrast of the two videos."""
    images = np.stack([frames.first, frames.second])
    deviations = images.std((1, 2)) + 1
    lumas = (colors @ _LUMA_WEIGHTS - images.mean((1, 2))[:, None]) * (deviations.min() / deviations)[:, None]
    tolerances = MAX_LUMA_DIFFERENCE + LUMA_EXTRAPOLATION_TOLERANCE * np.abs(lumas).min(0)
    return bool(np.median(np.abs(lumas[0] - lumas[1]) - tolerances) > 0)
