"""Finds the walk to the camera that ends a self-recorded video, and the walk away that starts it.

A pose is the keypoints of one frame. Poses are sampled `POSE_HZ` times per second.
"""

import numpy as np

from tiktok3k.sequences import compute_running_median
from tiktok3k.vision.trajectory import POSE_HZ, compute_shoulder_hip_distance

MIN_TORSO_SCALE = 1.3
"""The torso length at the end of the walk, over its median in the last `_REFERENCE_S` seconds."""
WALK_START_TORSO_SCALE = 1.08
"""The walk starts at the last pose at which that ratio was below this."""
MAX_WALK_S = 3.0
"""A slower approach is part of the dance, or a zoom."""
_REFERENCE_S = 6.0
_PEAK_POSE_COUNT = POSE_HZ
"""The number of final poses searched for the peak torso length. Poses of a frame-filling body are wrong."""
_MIN_POSE_COUNT = 4 * POSE_HZ


def find_camera_approach(keypoints: np.ndarray) -> np.ndarray:
    """Return bool [pose_count]: which of one person's `keypoints` [pose_count, 33, 3] are in either walk."""
    is_walking = np.zeros(len(keypoints), bool)
    if len(keypoints) >= _MIN_POSE_COUNT:
        lengths = compute_running_median(compute_shoulder_hip_distance(keypoints), 1)
        is_walking[len(lengths) - _count_final_walk_poses(lengths) :] = True
        is_walking[: _count_final_walk_poses(lengths[::-1])] = True
    return is_walking


def _count_final_walk_poses(torso_lengths: np.ndarray) -> int:
    recent = torso_lengths[-round(_REFERENCE_S * POSE_HZ) :]
    growth = recent[::-1] / max(np.median(recent), 1)
    peak_index = int(np.argmax(growth[:_PEAK_POSE_COUNT]))
    pose_count = peak_index + int(np.argmax(growth[peak_index:] < WALK_START_TORSO_SCALE))
    is_walk = pose_count <= MAX_WALK_S * POSE_HZ and growth[peak_index] >= MIN_TORSO_SCALE
    return pose_count if is_walk else 0
