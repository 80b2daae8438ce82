"""Bounding boxes: arrays whose last axis starts with left, top, right and bottom. Other axes broadcast."""

import numpy as np

LEFT, TOP, RIGHT, BOTTOM = range(4)
TOP_LEFT, BOTTOM_RIGHT = slice(0, 2), slice(2, 4)
BOX_COLUMNS = slice(0, 4)
SCORE_COLUMN = 4
"""A detection has the detector's score after its box."""
DETECTION_COLUMN_COUNT = 5


def compute_area(boxes: np.ndarray) -> np.ndarray:
    """Return the area of each box, which is 0 for an inverted box."""
    return np.maximum(boxes[..., BOTTOM_RIGHT] - boxes[..., TOP_LEFT], 0).prod(-1)


def compute_intersection_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the elementwise area of overlap."""
    corners = (
        np.maximum(first[..., TOP_LEFT], second[..., TOP_LEFT]),
        np.minimum(first[..., BOTTOM_RIGHT], second[..., BOTTOM_RIGHT]),
    )
    return compute_area(np.concatenate(corners, -1))


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the elementwise intersection over union, which is 0 for two empty boxes."""
    intersection = compute_intersection_area(first, second)
    return intersection / np.maximum(compute_area(first) + compute_area(second) - intersection, 1e-9)


def compute_center(boxes: np.ndarray) -> np.ndarray:
    """Return x and y as [..., 2]."""
    return (boxes[..., TOP_LEFT] + boxes[..., BOTTOM_RIGHT]) / 2
