"""Approximates a body by capsules (cylinders with hemispherical ends), given its 3D joint positions.

The CPU-only annotation model `lite` and the synthetic videos render these capsules.
"""

from collections.abc import Mapping

import numpy as np

from tiktok3k.body.capsules import Capsule
from tiktok3k.body.keypoints import SIDES

JointPositions = Mapping[str, np.ndarray]
"""Keypoint name to (x, y, z) in pixels: x right, y down, z away from the camera."""

HEAD_RADIUS_M = 0.088
_HAIR_RADIUS_M = HEAD_RADIUS_M + 0.008
_NECK_RADIUS_M = 0.048
_SHOULDER_RADIUS_M = 0.058
_HAND_RADIUS_M = 0.04
_TORSO_HALF_WIDTH_M, _TORSO_HALF_DEPTH_M = 0.155, 0.11
_LIMBS = (  # start joint, end joint, radius in meters, part
    ("shoulder", "elbow", 0.048, "upper_arm"),
    ("elbow", "wrist", 0.038, "lower_arm"),
    ("hip", "knee", 0.080, "upper_leg"),
    ("knee", "ankle", 0.056, "lower_leg"),
    ("heel", "big_toe", 0.042, "foot"),
)
# The start and end of a capsule along its axis, from its origin.
_TORSO_EXTENT = (0.1, 0.8)  # spine lengths from the pelvis
_SHOULDER_EXTENT = (0.42, -0.42)  # shoulder widths from the chest
_HAND_EXTENT = (0.4, 1.3)  # palm lengths from the wrist
_HEAD_EXTENT_M = (-0.025, 0.02)  # upward from between the ears
_HAIR_EXTENT_M = (0, -0.03)  # upward from the crown, the top of the head
_CROWN_UP_M, _CROWN_BACK_M = 0.042, 0.025


def build_body_capsules(joints: JointPositions, pixels_per_meter: float) -> list[Capsule]:
    """Return the capsules of the torso, head, limbs and hands, with the radii of an average adult."""

    def compute_midpoint(name: str) -> np.ndarray:
        return (joints[f"left_{name}"] + joints[f"right_{name}"]) / 2

    def build_capsule(
        origin: np.ndarray,
        axis: np.ndarray,
        extent: tuple[float, float],
        radius_m: float,
        part: str,
        depth_ratio: float = 1,
    ) -> Capsule:
        start, end = (origin + offset * axis for offset in extent)
        return Capsule(start, end, radius_m * pixels_per_meter, part, depth_ratio)

    chest, pelvis, head = compute_midpoint("shoulder"), compute_midpoint("hip"), compute_midpoint("ear")
    shoulder_axis = joints["left_shoulder"] - joints["right_shoulder"]
    # The torso's cross-section is an ellipse, so its projected width depends on yaw.
    yaw_sin_squared = float(_normalize_vector(shoulder_axis)[2] ** 2)  # 0 in frontal view, 1 in profile
    torso_radius_m = float(
        np.sqrt(_TORSO_HALF_WIDTH_M**2 * (1 - yaw_sin_squared) + _TORSO_HALF_DEPTH_M**2 * yaw_sin_squared)
    )
    torso_depth_ratio = _TORSO_HALF_WIDTH_M * _TORSO_HALF_DEPTH_M / torso_radius_m**2
    up = _normalize_vector(head - chest) * pixels_per_meter
    forward = _normalize_vector(joints["nose"] - head) * pixels_per_meter
    crown = head + _CROWN_UP_M * up - _CROWN_BACK_M * forward
    capsules = [
        build_capsule(pelvis, chest - pelvis, _TORSO_EXTENT, torso_radius_m, "torso", torso_depth_ratio),
        build_capsule(chest, shoulder_axis, _SHOULDER_EXTENT, _SHOULDER_RADIUS_M, "torso"),
        Capsule(chest, head, _NECK_RADIUS_M * pixels_per_meter, "face_neck"),
        build_capsule(head, up, _HEAD_EXTENT_M, HEAD_RADIUS_M, "face_neck"),
        build_capsule(crown, up, _HAIR_EXTENT_M, _HAIR_RADIUS_M, "hair"),
    ]
    for side in SIDES:
        capsules += [
            Capsule(
                joints[f"{side}_{start}"],
                joints[f"{side}_{end}"],
                radius_m * pixels_per_meter,
                f"{side}_{part}",
            )
            for start, end, radius_m, part in _LIMBS
        ]
        wrist = joints[f"{side}_wrist"]
        # A finger's `third_joint` is its base joint, counted from the tip.
        knuckles = (joints[f"{side}_forefinger_third_joint"] + joints[f"{side}_pinky_finger_third_joint"]) / 2
        capsules.append(build_capsule(wrist, knuckles - wrist, _HAND_EXTENT, _HAND_RADIUS_M, f"{side}_hand"))
    return capsules


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-9)
