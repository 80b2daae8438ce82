"""Scores how much a person dances.

Only the motion of limbs along the spine counts, in torso lengths. That is invariant to camera motion, and to
the turns of a person who only poses.
"""

from typing import NamedTuple

import numpy as np

from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, X_COLUMN, XY_COLUMNS, Y_COLUMN
from tiktok3k.sequences import build_sliding_windows
from tiktok3k.vision.landmarks import get_left_right_indices
from tiktok3k.vision.trajectory import POSE_HZ, compute_torso_length

WINDOW_S = 3.0
MIN_VISIBILITY = 0.5
RAISED_ARM_COSINE = -0.7
"""An arm bone is raised when its cosine with the upward direction of the spine is above this."""
LOWERED_ARMS_WEIGHT = 0.5
"""The factor on the score while the arms are never raised, as in walking."""
RAISED_ARMS_GAIN = 2
"""The weight grows by this times the fraction of the window with a raised arm, up to 1."""

_WINDOW_RADIUS = round(WINDOW_S / 2 * POSE_HZ)
_EPSILON = 1e-6


class _Bone(NamedTuple):
    """A limb section between two joints, and the weights of its mean absolute deviation and of its speed."""

    parent: str
    child: str
    deviation_weight: float
    speed_weight: float


_BONES = (
    _Bone("shoulder", "elbow", 1.0, 0.1),
    _Bone("elbow", "wrist", 0.5, 0.05),
    _Bone("hip", "knee", 0.5, 0.05),
    _Bone("knee", "ankle", 0.0, 0.05),
)


def compute_motion_score(keypoints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score `keypoints` [pose_count, 33, 3], which are x and y in pixels, and visibility.

    The poses are `POSE_HZ` (6) per second. The score is a weighted sum of the bones' deviation and speed.

    Returns:
        Each pose's score over the `WINDOW_S` around it, and its instantaneous limb speed.
    """
    shoulders = keypoints[:, get_left_right_indices("shoulder"), XY_COLUMNS]
    torso_length = compute_torso_length(keypoints)[:, None]
    spine = shoulders.mean(1) - keypoints[:, get_left_right_indices("hip"), XY_COLUMNS].mean(1)
    spine_direction = spine / (np.linalg.norm(spine, axis=-1, keepdims=True) + _EPSILON)
    left_shoulder_y, right_shoulder_y = shoulders[..., Y_COLUMN].T
    shoulder_tilt = (left_shoulder_y - right_shoulder_y) / torso_length.ravel()
    torso_tilt = np.column_stack([shoulder_tilt, spine_direction[:, X_COLUMN]])
    score = _compute_local_deviation(torso_tilt, np.ones_like(torso_tilt))
    speed, has_raised_arm = np.zeros(len(keypoints)), np.zeros(len(keypoints), bool)
    for bone in _BONES:
        parents, children = (keypoints[:, get_left_right_indices(name)] for name in (bone.parent, bone.child))
        offsets = children[..., XY_COLUMNS] - parents[..., XY_COLUMNS]  # [pose_count, side, 2]
        vectors = offsets / torso_length[..., None]
        heights = np.einsum("tsc,tc->ts", vectors, spine_direction)
        is_visible = children[..., CONFIDENCE_COLUMN] > MIN_VISIBILITY
        height_deltas = np.abs(np.diff(heights, axis=0, prepend=heights[:1])) * (
            is_visible & np.roll(is_visible, 1, 0)
        )
        score += bone.deviation_weight * _compute_local_deviation(heights, is_visible)
        speed += bone.speed_weight * POSE_HZ * height_deltas.mean(1)
        if bone.child in ("elbow", "wrist"):
            is_raised = heights > RAISED_ARM_COSINE * np.linalg.norm(vectors, axis=-1)
            has_raised_arm |= (is_visible & is_raised).any(1)
    score += build_sliding_windows(speed, _WINDOW_RADIUS).mean(-1)
    raised_fraction = build_sliding_windows(has_raised_arm, _WINDOW_RADIUS).mean(-1)
    weight = LOWERED_ARMS_WEIGHT + np.minimum(RAISED_ARMS_GAIN * raised_fraction, 1 - LOWERED_ARMS_WEIGHT)
    return score * weight, speed


def _compute_local_deviation(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the mean absolute deviation of `values` [pose_count, 2] in each window, over both columns."""
    windows, weights = (build_sliding_windows(array, _WINDOW_RADIUS) for array in (values, mask))
    means = (windows * weights).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + _EPSILON)
    return (np.abs(windows - means) * weights).mean((1, 2))
