"""Restricts a body-part segmentation to the dancer.

The segmentation is from Meta's Sapiens model, which labels every person in the frame. A bone is the line
between two adjacent body keypoints, and the subject is the dancer.
"""

import cv2
import numpy as np

from tiktok3k.body.keypoints import (
    BODY_EDGES,
    CONFIDENCE_COLUMN,
    MIN_CONFIDENCE,
    XY_COLUMNS,
    compute_keypoint_box,
)
from tiktok3k.vision.boxes import BOTTOM_RIGHT, TOP_LEFT

_STRIDE = 2
"""The mask is computed on every second row and column."""
_MAX_BONE_DISTANCE_RATIO = 0.4
"""The maximum distance of clothing from a bone, relative to the longer side of the keypoint box."""
_BONE_THICKNESS = 3
_MAX_COORDINATE = 1e4
_GAP_CLOSING_KERNEL = np.ones((5, 5), np.uint8)


def remove_bystanders(seg: np.ndarray, keypoints: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return `seg` with only the pixels that are near a bone and in a component that a bone intersects.

    Args:
        seg: uint8 [height, width] of part ids.
        keypoints: The dancer's [308 keypoints, 3] of x, y and confidence.
        box: Left, top, right and bottom. It replaces the bones if none is confident.
    """
    if not seg.any():
        return seg
    foreground = np.ascontiguousarray(seg[::_STRIDE, ::_STRIDE] > 0).view(np.uint8)
    bone_mask, subject_box = np.zeros_like(foreground), compute_keypoint_box(keypoints)
    bones = [
        bone[:, XY_COLUMNS]
        for bone in keypoints[BODY_EDGES, :]
        if bone[:, CONFIDENCE_COLUMN].min() >= MIN_CONFIDENCE
    ]
    if bones and subject_box is not None:
        lines = [np.int32(bone.clip(-_MAX_COORDINATE, _MAX_COORDINATE) / _STRIDE) for bone in bones]
        cv2.polylines(bone_mask, lines, False, 1, _BONE_THICKNESS)
    else:
        subject_box = box
        left, top, right, bottom = (box / _STRIDE).astype(np.int32).tolist()
        cv2.rectangle(bone_mask, (left, top), (right, bottom), 1, cv2.FILLED)
    # Closing small gaps keeps a motion-blurred hand or a strand of hair connected to the body.
    component_count, components = cv2.connectedComponents(cv2.dilate(foreground, _GAP_CLOSING_KERNEL))
    is_subject_component = np.bincount(components[bone_mask > 0], minlength=component_count) > 0
    is_subject_component[0] = False  # the background
    max_distance = (
        _MAX_BONE_DISTANCE_RATIO * (subject_box[BOTTOM_RIGHT] - subject_box[TOP_LEFT]).max() / _STRIDE
    )
    is_near_bone = cv2.distanceTransform(1 - bone_mask, cv2.DIST_L2, 3) <= max_distance
    subject_mask = (is_subject_component[components] & is_near_bone).repeat(_STRIDE, 0).repeat(_STRIDE, 1)
    return seg * subject_mask[: seg.shape[0], : seg.shape[1]]
