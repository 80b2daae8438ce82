"""Classifies the framing of segments (candidate clips): how much of the dancer's body is visible."""

import numpy as np

from curation.select.motion_score import MIN_VISIBILITY
from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, XY_COLUMNS
from tiktok3k.vision.landmarks import get_left_right_indices

MIN_VISIBLE_FRACTION = 0.7
"""A framing applies when its joint is visible in more than this fraction of the poses."""

_FRAMING_JOINTS = {"full": "ankle", "knees": "knee", "upper": "elbow"}


def classify_framings(keypoints: np.ndarray, active_sizes: np.ndarray) -> list[str]:
    """Return the `framing` of each segment.

    Args:
        keypoints: [segment_count, pose_count, 33, 3]: x and y in pixels, and confidence.
        active_sizes: [segment_count, 2]: the width and height of the frame without its letterbox borders.
    """
    conditions = []
    for joint in _FRAMING_JOINTS.values():
        joints = keypoints[:, :, get_left_right_indices(joint)]
        xy = joints[..., XY_COLUMNS]
        is_inside = ((xy >= 0) & (xy <= active_sizes[:, None, None])).all(-1)
        is_visible = (joints[..., CONFIDENCE_COLUMN] > MIN_VISIBILITY) & is_inside
        conditions.append(is_visible.any(-1).sum(1) > MIN_VISIBLE_FRACTION * keypoints.shape[1])
    return np.select(conditions, list(_FRAMING_JOINTS), "face").tolist()
