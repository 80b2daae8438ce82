"""Procedural dance motion: joint angles from a seed, and forward kinematics.

Abduction raises a limb sideways, and flexion bends a joint or swings a limb forward. `_M` marks meters.
"""

import numpy as np

from tiktok3k.body.keypoints import SIDES

_X_AXIS, _Y_AXIS, _Z_AXIS = range(3)
_UP = np.array([0, -1.0, 0])
_RIGHT = np.array([1.0, 0, 0])
_FORWARD = np.array([0, 0, -1.0])

_ANGLE_RANGES = {  # mean and amplitude in radians
    "pelvis_yaw": (0, 0.35),
    "torso_roll": (0, 0.12),
    "head_roll": (0, 0.15),
    "shoulder_abduction": (1.1, 0.85),
    "shoulder_flexion": (0.25, 0.3),
    "elbow_flexion": (0.8, 0.8),
    "hip_abduction": (0.16, 0.16),
    "hip_flexion": (0.25, 0.3),
    "knee_flexion": (0.4, 0.4),
}
# For the slow and the fast sinusoid of each angle.
_MIN_FREQUENCIES_HZ, _MAX_FREQUENCIES_HZ = (0.25, 0.7), (0.6, 1.1)
_SINUSOID_WEIGHTS = np.array([0.6, 0.4])

_SPINE_LENGTH_M, _NECK_LENGTH_M = 0.5, 0.22
_SHOULDER_HALF_WIDTH_M, _HIP_HALF_WIDTH_M, _HEAD_HALF_WIDTH_M = 0.18, 0.09, 0.085
_UPPER_ARM_LENGTH_M, _FOREARM_LENGTH_M = 0.29, 0.25
_THIGH_LENGTH_M, _SHIN_LENGTH_M = 0.43, 0.42
_FLOOR_CLEARANCE_M = 0.04
"""The height of the lowest joint."""
# Offsets from the parent joint in meters, for the left side.
_NOSE_OFFSET = 0.1 * _FORWARD - 0.015 * _UP
_EYE_OFFSET = 0.034 * _RIGHT + 0.081 * _FORWARD + 0.018 * _UP
_FOREFINGER_OFFSET = 0.02 * _RIGHT - 0.085 * _UP
_PINKY_OFFSET = -0.02 * _RIGHT - 0.085 * _UP
_HEEL_OFFSET = -0.04 * _UP - 0.02 * _FORWARD
_BIG_TOE_OFFSET = 0.06 * _RIGHT - 0.07 * _UP + 0.14 * _FORWARD


class ProceduralMotion:
    """Aperiodic motion in which each joint angle is a sum of two sinusoids of random frequency and phase.

    `energy` scales the amplitudes, so 0 gives a static pose.
    """

    def __init__(self, seed: int, energy: float = 1.0) -> None:
        rng = np.random.default_rng(seed)
        shape = (len(SIDES), len(_ANGLE_RANGES), len(_SINUSOID_WEIGHTS))
        self._frequencies_hz = rng.uniform(_MIN_FREQUENCIES_HZ, _MAX_FREQUENCIES_HZ, shape)
        self._phases = rng.uniform(0, 2 * np.pi, shape)
        self._energy = energy

    def compute_joint_angles(self, time_s: float) -> list[dict[str, float]]:
        """Return the left and the right side's angles in radians. The torso and head use the left side's."""
        sinusoids = np.sin(2 * np.pi * self._frequencies_hz * time_s + self._phases)
        return [
            {
                name: mean + amplitude * value
                for (name, (mean, amplitude)), value in zip(_ANGLE_RANGES.items(), side_values, strict=True)
            }
            for side_values in sinusoids @ _SINUSOID_WEIGHTS * self._energy
        ]

    def compute_joint_positions(self, time_s: float) -> dict[str, np.ndarray]:
        """Return meters from the floor below the pelvis: x right, y down, z away from the camera."""
        angles_by_side = self.compute_joint_angles(time_s)
        torso_angles = angles_by_side[0]
        pelvis_rotation = _build_rotation_matrix(_Y_AXIS, torso_angles["pelvis_yaw"])
        torso_rotation = pelvis_rotation @ _build_rotation_matrix(_Z_AXIS, torso_angles["torso_roll"])
        head_rotation = torso_rotation @ _build_rotation_matrix(_Z_AXIS, torso_angles["head_roll"])
        chest = torso_rotation @ _UP * _SPINE_LENGTH_M
        head = chest + head_rotation @ _UP * _NECK_LENGTH_M
        joints = {"nose": head + head_rotation @ _NOSE_OFFSET}
        # The dancer faces the camera, so the left side is at positive x.
        for side, sign, angles in zip(SIDES, (1, -1), angles_by_side, strict=True):
            lateral, mirror = sign * _RIGHT, np.array([sign, 1, 1])
            arm_rotation = _rotate_limb(
                torso_rotation, sign * angles["shoulder_abduction"], angles["shoulder_flexion"]
            )
            forearm_rotation = arm_rotation @ _build_rotation_matrix(_Z_AXIS, -sign * angles["elbow_flexion"])
            thigh_rotation = _rotate_limb(
                pelvis_rotation, sign * angles["hip_abduction"], angles["hip_flexion"]
            )
            shin_rotation = thigh_rotation @ _build_rotation_matrix(_X_AXIS, angles["knee_flexion"])
            shoulder = chest + torso_rotation @ lateral * _SHOULDER_HALF_WIDTH_M
            elbow = shoulder - arm_rotation @ _UP * _UPPER_ARM_LENGTH_M
            wrist = elbow - forearm_rotation @ _UP * _FOREARM_LENGTH_M
            hip = pelvis_rotation @ lateral * _HIP_HALF_WIDTH_M
            knee = hip - thigh_rotation @ _UP * _THIGH_LENGTH_M
            ankle = knee - shin_rotation @ _UP * _SHIN_LENGTH_M
            side_joints = {
                "eye": head + head_rotation @ (mirror * _EYE_OFFSET),
                "ear": head + head_rotation @ lateral * _HEAD_HALF_WIDTH_M,
                "shoulder": shoulder,
                "elbow": elbow,
                "wrist": wrist,
                "forefinger_third_joint": wrist + forearm_rotation @ (mirror * _FOREFINGER_OFFSET),
                "pinky_finger_third_joint": wrist + forearm_rotation @ (mirror * _PINKY_OFFSET),
                "hip": hip,
                "knee": knee,
                "ankle": ankle,
                "heel": ankle + pelvis_rotation @ _HEEL_OFFSET,
                "big_toe": ankle + pelvis_rotation @ (mirror * _BIG_TOE_OFFSET),
            }
            joints |= {f"{side}_{name}": position for name, position in side_joints.items()}
        floor_offset = _UP * (max(y for _, y, _ in joints.values()) + _FLOOR_CLEARANCE_M)
        return {name: position + floor_offset for name, position in joints.items()}


def _rotate_limb(parent_rotation: np.ndarray, abduction: float, flexion: float) -> np.ndarray:
    """Return the rotation of a limb raised toward positive x by `abduction` and forward by `flexion`."""
    return (
        parent_rotation
        @ _build_rotation_matrix(_Z_AXIS, -abduction)
        @ _build_rotation_matrix(_X_AXIS, -flexion)
    )


def _build_rotation_matrix(axis: int, angle: float) -> np.ndarray:
    first, second = (axis + 1) % 3, (axis + 2) % 3
    rotation = np.eye(3)
    rotation[[first, second], [first, second]] = np.cos(angle)
    rotation[second, first], rotation[first, second] = np.sin(angle), -np.sin(angle)
    return rotation
