"""The 308 keypoints of Meta's Sapiens models, which all annotations use. "Left" is the person's left."""

import csv
from importlib.resources import files
from itertools import pairwise

import numpy as np

_ROWS = list(csv.DictReader(files(__package__).joinpath("keypoints.csv").read_text("utf-8").splitlines()))

NAMES = tuple(row["name"] for row in _ROWS)
INDEX = {name: index for index, name in enumerate(NAMES)}
FLIP_INDICES = np.array([INDEX[row["mirror"]] for row in _ROWS])
"""For each keypoint, the index of its counterpart in a horizontally flipped image."""

SIDES = ("left", "right")
X_COLUMN, Y_COLUMN, CONFIDENCE_COLUMN = range(3)
"""The last axis of every keypoint array."""
XY_COLUMNS = slice(X_COLUMN, Y_COLUMN + 1)
MIN_CONFIDENCE = 0.3
"""Keypoints below this confidence are treated as missing."""
FACE = range(INDEX["center_of_glabella"], INDEX["l_top_end_of_inferior_crus"])
"""The indices of the dense face keypoints: from between the eyebrows up to the first ear keypoint."""


def _build_edges(*chains: str) -> list[tuple[int, int]]:
    """Return the index pairs of adjacent names in each chain, where `*` expands to each of `SIDES`."""
    edges = [
        edge
        for side in SIDES
        for chain in chains
        for edge in pairwise(INDEX[name.replace("*", side)] for name in chain.split())
    ]
    return list(dict.fromkeys(edges))


BODY_EDGES = _build_edges(
    "left_shoulder right_shoulder",
    "left_hip right_hip",
    "*_shoulder *_hip *_knee *_ankle *_big_toe",
    "*_ankle *_heel",
    "*_shoulder *_elbow *_wrist",
    "nose *_eye *_ear",
)
FINGER_EDGES = _build_edges(
    *(
        f"*_wrist *_{finger}_third_joint *_{finger}2 *_{finger}3 *_{finger}4"
        for finger in ("thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger")
    )
)


def compute_keypoint_box(keypoints: np.ndarray) -> np.ndarray | None:
    """Return left, top, right and bottom of the confident `keypoints` [..., 3], or None if there are none."""
    xy = keypoints[keypoints[..., CONFIDENCE_COLUMN] >= MIN_CONFIDENCE][:, XY_COLUMNS]
    return np.concatenate([xy.min(0), xy.max(0)]) if len(xy) else None
