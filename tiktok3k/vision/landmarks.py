"""The 33 landmarks (keypoints) of the pose model BlazePose, in output order, named as in `body.keypoints`."""

import numpy as np

_BILATERAL_NAMES = (
    *("shoulder", "elbow", "wrist", "pinky_finger_third_joint", "forefinger_third_joint", "thumb3"),
    *("hip", "knee", "ankle", "heel", "big_toe"),
)

LANDMARKS = (
    "nose",
    *("l_inner_end_of_upper_lash_line", "left_eye", "l_outer_end_of_upper_lash_line"),
    *("r_inner_end_of_upper_lash_line", "right_eye", "r_outer_end_of_upper_lash_line"),
    *("left_ear", "right_ear", "l_outer_corner_of_mouth", "r_outer_corner_of_mouth"),
    *(f"{side}_{name}" for name in _BILATERAL_NAMES for side in ("left", "right")),
)


def get_left_right_indices(name: str) -> list[int]:
    """Return the indices in `LANDMARKS` of `left_{name}` and `right_{name}`."""
    return [LANDMARKS.index(f"left_{name}"), LANDMARKS.index(f"right_{name}")]


TORSO_INDICES = [*get_left_right_indices("shoulder"), *get_left_right_indices("hip")]
LIMB_JOINT_INDICES = np.array(
    [get_left_right_indices(name) for name in ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")]
)
"""[joint_count, side]: the joints of the arms and legs, left and right."""
