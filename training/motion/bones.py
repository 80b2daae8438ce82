"""Converts between keypoints and bone features, a representation that keeps limb lengths constant.

A bone is the line between two adjacent joints. Keypoints are [frames, 308, 3] arrays of x, y and confidence.
A frame's features are each bone's 2D direction, whose norm shrinks with foreshortening, and then the offset
of the pelvis from its median position, in torso lengths.
"""

from itertools import pairwise

import numpy as np

from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    INDEX,
    MIN_CONFIDENCE,
    NAMES,
    SIDES,
    X_COLUMN,
    XY_COLUMNS,
)
from tiktok3k.video.geometry import Size

FPS = 24
"""The frame rate of generated keypoints."""
CANVAS_SIZE = Size(576, 1024)
"""The image size that generated keypoints refer to."""

_BONE_CHAINS = ("chest *_shoulder *_elbow *_wrist", "pelvis *_hip *_knee *_ankle", "nose *_eye *_ear")
"""Connected joints, where `*` stands for each of `SIDES`."""
BONES = [
    ("pelvis", "chest"),
    ("chest", "nose"),
    *(
        bone
        for side in SIDES
        for chain in _BONE_CHAINS
        for bone in pairwise(chain.replace("*", side).split())
    ),
]
"""(parent, child) joint names, in topological order."""
FEATURE_COUNT = 2 * len(BONES) + 2
BONE_X_COLUMNS, BONE_Y_COLUMNS, _PELVIS_COLUMNS = slice(0, -2, 2), slice(1, -2, 2), slice(-2, None)

_TORSO_BONE = BONES.index(("pelvis", "chest"))
_LATERAL_BONES = [BONES.index(bone) for bone in (("chest", "left_shoulder"), ("pelvis", "left_hip"))]
_MIDPOINT_JOINTS = {"pelvis": "hip", "chest": "shoulder"}
_FULL_BODY_INDICES = [
    INDEX[f"{side}_{name}"] for side in SIDES for name in ("shoulder", "hip", "knee", "ankle")
]
_MIN_VISIBLE_FRACTION = 0.8
_MIN_LATERAL_EXTENT, _MIN_TORSO_EXTENT = 0.5, 0.65
"""A frontal pose's shoulder and hip x extent, and projected torso length, as fractions of bone length."""
_BONE_LENGTH_PERCENTILE = 70
"""Estimates a bone's true length from its projected lengths, which foreshortening reduces."""
_MAX_FEATURE_VALUE = 2
_CANVAS_TORSO_LENGTH = 0.19 * CANVAS_SIZE.height
_CANVAS_PELVIS_POSITION = np.multiply(CANVAS_SIZE, [0.5, 0.54])


def is_full_body_visible(keypoints: np.ndarray) -> bool:
    """Return whether most shoulder, hip, knee and ankle keypoints in [frames, 308, 3] are confident."""
    return bool(
        (keypoints[:, _FULL_BODY_INDICES, CONFIDENCE_COLUMN] >= MIN_CONFIDENCE).mean() > _MIN_VISIBLE_FRACTION
    )


def is_frontal(features: np.ndarray) -> bool:
    """Return whether a 2D skeleton can represent the motion: facing the camera and not bending toward it."""
    directions = _get_directions(features)
    return bool(
        directions[:, _LATERAL_BONES, X_COLUMN].min() > _MIN_LATERAL_EXTENT
        and np.linalg.norm(directions[:, _TORSO_BONE], axis=-1).min() > _MIN_TORSO_EXTENT
    )


def encode_bone_features(keypoints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert [frames, 308, 3] to float32 [frames, FEATURE_COUNT], and bone lengths in torso lengths."""
    joints = {name: keypoints[:, INDEX[name], XY_COLUMNS] for bone in BONES for name in bone if name in INDEX}
    for name, paired_name in _MIDPOINT_JOINTS.items():
        joints[name] = (joints[f"left_{paired_name}"] + joints[f"right_{paired_name}"]) / 2
    vectors = np.stack([joints[child] - joints[parent] for parent, child in BONES], 1)
    lengths = np.percentile(np.linalg.norm(vectors, axis=-1), _BONE_LENGTH_PERCENTILE, axis=0) + 1e-3
    pelvis_offsets = (joints["pelvis"] - np.median(joints["pelvis"], 0)) / lengths[_TORSO_BONE]
    features = np.column_stack([(vectors / lengths[:, None]).reshape(len(vectors), -1), pelvis_offsets])
    features = features.clip(-_MAX_FEATURE_VALUE, _MAX_FEATURE_VALUE)
    return features.astype(np.float32), lengths / lengths[_TORSO_BONE]


def decode_bone_features(features: np.ndarray, bone_lengths: np.ndarray) -> np.ndarray:
    """Return keypoints [frames, 308, 3] on `CANVAS_SIZE`, with every bone at full length in every frame."""
    directions = _get_directions(features)
    unit_vectors = directions / (np.linalg.norm(directions, axis=-1, keepdims=True) + 1e-9)
    vectors = unit_vectors * bone_lengths[:, None] * _CANVAS_TORSO_LENGTH
    joints = {"pelvis": _CANVAS_PELVIS_POSITION + features[:, _PELVIS_COLUMNS] * _CANVAS_TORSO_LENGTH}
    keypoints = np.zeros((len(features), len(NAMES), 3), np.float32)
    for index, (parent, child) in enumerate(BONES):
        joints[child] = joints[parent] + vectors[:, index]
        if parent in _MIDPOINT_JOINTS and child.startswith("right"):  # shoulder and hip lines are rigid
            joints[child] = 2 * joints[parent] - joints[child.replace("right", "left")]
        if child in INDEX:
            keypoints[:, INDEX[child]] = np.column_stack([joints[child], np.ones(len(features))])
    return keypoints


def _get_directions(features: np.ndarray) -> np.ndarray:
    return features[:, : 2 * len(BONES)].reshape(len(features), -1, 2)
