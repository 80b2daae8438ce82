"""Pose sampling, and the dancer's bounding box over time.

`keypoints` is a [..., pose_count, 33, 3] array of x and y in pixels and confidence, sampled at `POSE_HZ`.
"""

import numpy as np

from tiktok3k.body.keypoints import XY_COLUMNS
from tiktok3k.sequences import compute_running_median
from tiktok3k.vision.landmarks import get_left_right_indices

POSE_HZ = 6
SECONDARY_PERSON_THRESHOLD = 0.9
"""The minimum detector score at which a person other than the dancer counts as present."""

_SAMPLING_TOLERANCE = 0.05
"""The allowance for timestamp rounding, as a fraction of the sampling period."""
_BOX_MARGIN_RATIO = 0.4
"""The margin between the keypoints and the body's outline, in torso lengths."""
_POSES_PER_BOX = POSE_HZ // 2


def should_sample_pose(time_s: float, previous_time_s: float | None) -> bool:
    """Return whether `time_s` is in another sampling period than the previous sample, if there is one."""
    return previous_time_s is None or _get_period_index(time_s) != _get_period_index(previous_time_s)


def compute_shoulder_hip_distance(keypoints: np.ndarray) -> np.ndarray:
    """Return [..., pose_count] distances from the center of the shoulders to that of the hips."""
    shoulders, hips = (
        keypoints[..., get_left_right_indices(name), XY_COLUMNS].mean(-2) for name in ("shoulder", "hip")
    )
    return np.linalg.norm(shoulders - hips, axis=-1)


def compute_torso_length(keypoints: np.ndarray) -> np.ndarray:
    """Return [..., pose_count] shoulder-to-hip distances, median-filtered since bending foreshortens them."""
    return compute_running_median(compute_shoulder_hip_distance(keypoints).T, POSE_HZ).T + 1e-3


def compute_box_tracks(
    times_s: np.ndarray, keypoints: np.ndarray, torso_lengths: np.ndarray, image_sizes: np.ndarray
) -> list[list[float]]:
    """Return each clip's boxes, two a second, as a flattened [box_count, 5]: time, left, top, right, bottom.

    A box encloses the poses between the previous box and the next, and is clipped to the image.

    Args:
        times_s: [clip_count, pose_count].
        keypoints: [clip_count, pose_count, 33, 3].
        torso_lengths: The result of `compute_torso_length`.
        image_sizes: [clip_count, 2]: width and height.
    """
    pose_count = keypoints.shape[1]
    centers = np.arange(0, pose_count, _POSES_PER_BOX)
    windows = (centers[:, None] + np.arange(1 - _POSES_PER_BOX, _POSES_PER_BOX)).clip(0, pose_count - 1)
    xy, margins = keypoints[..., XY_COLUMNS], _BOX_MARGIN_RATIO * torso_lengths[..., None]
    top_left = (xy.min(2) - margins)[:, windows].min(2)  # [clip_count, box_count, 2]
    bottom_right = (xy.max(2) + margins)[:, windows].max(2)
    corners = (corner.clip(0, image_sizes[:, None]).round() for corner in (top_left, bottom_right))
    return np.concatenate([times_s[:, centers, None], *corners], -1).reshape(len(keypoints), -1).tolist()


def _get_period_index(time_s: float) -> int:
    return int(time_s * POSE_HZ + _SAMPLING_TOLERANCE)
