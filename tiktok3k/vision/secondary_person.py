"""Checks whether a second detection is another person, or a mirror image, a poster or an object.

The primary person is the largest confidently detected one. One frame is weak evidence, so each check is a
vote, and the caller sums the votes of nearby frames.
"""

from enum import IntEnum

import cv2
import numpy as np

from tiktok3k.body.keypoints import XY_COLUMNS
from tiktok3k.vision.boxes import BOTTOM, BOX_COLUMNS, SCORE_COLUMN, TOP
from tiktok3k.vision.landmarks import LIMB_JOINT_INDICES
from tiktok3k.vision.pose import MIN_POSE_SCORE, Pose, PoseEstimator

CERTAIN_PERSON_THRESHOLD = 0.98
"""A detection with a lower score counts as a person only if the pose model agrees."""

_PIXEL_CHANGE_THRESHOLD = 16  # 8-bit levels of any channel
_MAX_STATIC_CHANGE_FRACTION = 0.003
_MAX_REFLECTION_HEIGHT_RATIO = 0.95
"""A reflection is farther from the camera than the person, and so smaller."""
_MAX_COLOR_DIFFERENCE = 45
_MAX_POSE_DISTANCE = 0.3
"""The mean distance of corresponding joints, in units of the root mean square radius of a pose."""
_MIN_POSE_DISTANCE_RATIO = 1.5
"""The factor by which the mirrored and unmirrored pose distances must differ to decide a vote."""


class Vote(IntEnum):
    """The evidence of one frame."""

    NOT_A_PERSON = -1
    UNDECIDED = 0
    PERSON = 1


def vote_on_detection(
    detection: np.ndarray,
    primary_box: np.ndarray,
    rgb: np.ndarray,
    earlier_rgb: np.ndarray | None,
    estimator: PoseEstimator,
) -> Vote:
    """Vote on one secondary detection.

    Args:
        detection: Its left, top, right and bottom in pixels, and its score.
        primary_box: The primary person's box in pixels.
        rgb: The uint8 frame.
        earlier_rgb: The frame about a second earlier, if there is one.
        estimator: The pose model.
    """
    box = detection[BOX_COLUMNS]
    if earlier_rgb is not None and _is_static(box, rgb, earlier_rgb):
        return Vote.NOT_A_PERSON
    height, primary_height = box[BOTTOM] - box[TOP], primary_box[BOTTOM] - primary_box[TOP]
    is_smaller = height < _MAX_REFLECTION_HEIGHT_RATIO * primary_height
    is_certain = detection[SCORE_COLUMN] >= CERTAIN_PERSON_THRESHOLD
    if is_certain and not is_smaller:
        return Vote.PERSON
    pose = estimator.estimate_from_box(rgb, box)
    if pose.score < MIN_POSE_SCORE or not pose.matches_box(box, rgb.shape):
        return Vote.UNDECIDED if is_certain else Vote.NOT_A_PERSON
    if not is_smaller:
        return Vote.PERSON
    primary_pose = estimator.estimate_from_box(rgb, primary_box)
    color_difference = primary_pose.sample_torso_color(rgb) - pose.sample_torso_color(rgb)
    if np.abs(color_difference).max() > _MAX_COLOR_DIFFERENCE:
        return Vote.PERSON
    return _compare_poses(primary_pose, pose)


def _is_static(box: np.ndarray, rgb: np.ndarray, earlier_rgb: np.ndarray) -> bool:
    if rgb.shape != earlier_rgb.shape:
        return False
    left, top, right, bottom = box.round().astype(int)
    is_changed = cv2.absdiff(rgb, earlier_rgb)[top:bottom, left:right].max(-1) > _PIXEL_CHANGE_THRESHOLD
    return np.count_nonzero(is_changed) < _MAX_STATIC_CHANGE_FRACTION * is_changed.size


def _compare_poses(first_pose: Pose, second_pose: Pose) -> Vote:
    """A reflection moves its right limbs as the person moves the left ones; a dance partner does not."""
    first, second = _normalize_joints(first_pose), _normalize_joints(second_pose)
    swapped = second[:, ::-1]
    unmirrored_distance, rear_mirror_distance, side_mirror_distance = (
        np.linalg.norm(first - other, axis=-1).mean() for other in (second, swapped, swapped * [-1, 1])
    )
    mirror_distance = min(rear_mirror_distance, side_mirror_distance)
    if mirror_distance > min(_MAX_POSE_DISTANCE, _MIN_POSE_DISTANCE_RATIO * unmirrored_distance):
        return Vote.PERSON
    return (
        Vote.NOT_A_PERSON
        if _MIN_POSE_DISTANCE_RATIO * mirror_distance < unmirrored_distance
        else Vote.UNDECIDED
    )


def _normalize_joints(pose: Pose) -> np.ndarray:
    """Return [joint_count, side, 2] with zero mean and unit root mean square radius."""
    joints = pose.keypoints[LIMB_JOINT_INDICES, XY_COLUMNS]
    joints = joints - joints.mean((0, 1))
    return joints / (np.sqrt(np.square(joints).sum(-1).mean()) + 1e-9)
