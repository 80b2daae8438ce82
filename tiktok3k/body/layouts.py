"""The keypoint layouts of COCO, OpenPose and DWPose, in terms of the 308 keypoints of Meta's Sapiens.

A layout is a sequence of points. Each point is one name of `keypoints.NAMES`, or several names separated by
spaces, which stand for their mean.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, INDEX, SIDES

_HEAD_PARTS = ("eye", "ear")
_ARM_PARTS = ("shoulder", "elbow", "wrist")
_LEG_PARTS = ("hip", "knee", "ankle")
_FINGERS = ("thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger")

COCO_BODY = (
    "nose",
    *(f"{side}_{part}" for part in (*_HEAD_PARTS, *_ARM_PARTS, *_LEG_PARTS) for side in SIDES),
)
"""COCO's 17 body points."""
OPENPOSE_BODY = (
    "nose",
    "left_shoulder right_shoulder",  # the neck
    *(f"{side}_{part}" for limb in (_ARM_PARTS, _LEG_PARTS) for side in reversed(SIDES) for part in limb),
    *(f"{side}_{part}" for part in _HEAD_PARTS for side in reversed(SIDES)),
)
"""The 18 body points of OpenPose and DWPose."""
HANDS = {
    side: (
        f"{side}_wrist",
        *(f"{side}_{finger}{joint}" for finger in _FINGERS for joint in ("_third_joint", 2, 3, 4)),
    )
    for side in SIDES
}
"""Each hand's 21 points, in the order of COCO-WholeBody, OpenPose and DWPose."""

FACE = (
    "tip_of_chin",
    *(
        point.replace("*", side)
        for side in "rl"
        for point in (
            "end_of_*_eyebrow",
            *(f"upper_midpoint_{number}_of_*_eyebrow" for number in (1, 2, 3)),
            "upper_startpoint_of_*_eyebrow",
            "*_outer_end_of_upper_lash_line",
            "*_inner_end_of_upper_lash_line",
            *(
                f"*_centerpoint_of_{lid}_lash_line *_midpoint_{number}_of_{lid}_lash_line"
                for lid in ("upper", "lower")
                for number in (1, 2)
            ),
            "outer_corner_of_*_nostril",
            "inner_corner_of_*_nostril",
            "*_outer_corner_of_mouth",
            "*_inner_corner_of_mouth",
        )
    ),
    "center_of_nose_root",
    "center_of_nose_root center_of_nose_root tip_of_nose",
    "center_of_nose_root tip_of_nose tip_of_nose",
    "tip_of_nose",
    "bottom_center_of_nose",
    "center_of_cupid_bow",
    "center_of_lower_outer_lip",
    *(f"midpoint_{number}_of_{lip}_outer_lip" for lip in ("upper", "lower") for number in (1, 2, 4, 5)),
    *(f"center_of_{lip}_inner_lip" for lip in ("upper", "lower")),
    *(f"midpoint_{number}_of_{lip}_inner_lip" for lip in ("upper", "lower") for number in (1, 2)),
)
"""52 of DWPose's 68 face points: Sapiens has none on the jawline but the chin. No official mapping exists, so
these are matched by name, and are not in DWPose's order.
"""


def select_points(keypoints: np.ndarray, layout: Sequence[str]) -> np.ndarray:
    """Return [..., len(layout), 3] from `keypoints` [..., 308, 3]: x, y and confidence.

    The confidence of a mean is the minimum over its keypoints.
    """
    sources = keypoints[..., _build_source_indices(tuple(layout)), :]  # [..., point_count, source_count, 3]
    points = sources.mean(-2, dtype=float)
    points[..., CONFIDENCE_COLUMN] = sources[..., CONFIDENCE_COLUMN].min(-1)
    return points


@cache
def _build_source_indices(layout: tuple[str, ...]) -> np.ndarray:
    """Return [len(layout), source_count] keypoint indices. Shorter rows repeat, which keeps their mean."""
    rows = [[INDEX[name] for name in point.split()] for point in layout]
    source_count = np.lcm.reduce([1, *map(len, rows)])
    return np.array([np.resize(row, source_count) for row in rows], int).reshape(len(rows), source_count)
