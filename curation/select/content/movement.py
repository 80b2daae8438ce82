"""Pose features that tell a dance from an exercise: exercises repeat one movement, and dances vary.

The functions take a batch of segments (candidate clips). `keypoints` is [segment_count, pose_count, 33, 3]: x
and y in pixels, and confidence. `torso_lengths` is [segment_count, pose_count], in pixels.
"""

import numpy as np

from curation.select.motion_score import MIN_VISIBILITY
from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, XY_COLUMNS
from tiktok3k.vision.landmarks import get_left_right_indices
from tiktok3k.vision.trajectory import POSE_HZ

REPETITION_THRESHOLD, REPETITION_WEIGHT = 0.4, 4
NEUTRAL_VARIETY, MAX_VARIETY_DIFFERENCE, VARIETY_WEIGHT = 0.35, 0.25, 4
LOW_MOTION_THRESHOLD, LOW_MOTION_WEIGHT = 0.2, 20
"""Each weight is in logits per unit of its feature. Low motion lowers the log odds of dance."""

_LIMB_JOINTS = [
    index for name in ("elbow", "wrist", "knee", "ankle") for index in get_left_right_indices(name)
]
_MIN_PERIOD_S, _MAX_PERIOD_S = 0.5, 5.0
_MIN_POSE_COUNT = 2 * POSE_HZ  # `POSE_HZ` is the number of poses per second
_EPSILON = 1e-9


def compute_dance_logits_from_poses(
    keypoints: np.ndarray, torso_lengths: np.ndarray, motion: np.ndarray
) -> np.ndarray:
    """Return [segment_count] log odds of dance. `motion` is each segment's mean `compute_motion_score`."""
    logits = -LOW_MOTION_WEIGHT * np.maximum(LOW_MOTION_THRESHOLD - motion, 0)
    if keypoints.shape[1] >= _MIN_POSE_COUNT:
        repetition, variety = compute_movement_features(keypoints, torso_lengths)
        logits -= REPETITION_WEIGHT * np.maximum(repetition - REPETITION_THRESHOLD, 0)
        logits += VARIETY_WEIGHT * np.clip(
            variety - NEUTRAL_VARIETY, -MAX_VARIETY_DIFFERENCE, MAX_VARIETY_DIFFERENCE
        )
    return logits


def compute_movement_features(
    keypoints: np.ndarray, torso_lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the repetition and the variety, each [segment_count].

    The repetition is the highest autocorrelation of the limb positions at any period. The variety is the
    fraction of their variance outside the first principal component.
    """
    segment_count, pose_count = torso_lengths.shape
    hips = keypoints[:, :, get_left_right_indices("hip"), XY_COLUMNS].mean(2, keepdims=True)
    joints = keypoints[:, :, _LIMB_JOINTS]
    limbs = (joints[..., XY_COLUMNS] - hips) / torso_lengths[..., None, None]
    is_visible = np.median(joints[..., CONFIDENCE_COLUMN], 1, keepdims=True) > MIN_VISIBILITY
    limbs = (limbs - limbs.mean(1, keepdims=True)) * is_visible[..., None]
    positions = np.ascontiguousarray(limbs).reshape(segment_count, pose_count, -1)
    lags = np.arange(min(round(_MAX_PERIOD_S * POSE_HZ), pose_count // 2) + 1)
    autocorrelation = np.array(  # [lag_count, segment_count]
        [np.einsum("spc,spc->s", positions[:, lag:], positions[:, : pose_count - lag]) for lag in lags]
    )
    variance = autocorrelation[0] + _EPSILON
    autocorrelation *= pose_count / (pose_count - lags[:, None]) / variance
    # A slow movement also correlates with itself, so only a rise after a decline counts.
    rise = autocorrelation - np.maximum(np.minimum.accumulate(autocorrelation), 0)
    repetition = rise[round(_MIN_PERIOD_S * POSE_HZ) :].max(0)
    variety = 1 - np.linalg.eigvalsh(positions.mT @ positions)[:, -1] / variance
    return repetition, variety
