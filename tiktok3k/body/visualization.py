"""Draws keypoints as a stick figure (the skeleton map), and defines the colors of body parts."""

import colorsys

import cv2
import numpy as np

from tiktok3k.body import parts
from tiktok3k.body.keypoints import (
    BODY_EDGES,
    CONFIDENCE_COLUMN,
    FACE,
    FINGER_EDGES,
    MIN_CONFIDENCE,
    XY_COLUMNS,
)

_GOLDEN_ANGLE = 0.381966  # as a fraction of the hue circle
_SATURATION = 0.85
_SUBPIXEL_BITS = 3
_MAX_COORDINATE = 1e5  # keeps fixed-point coordinates within int32
_REFERENCE_LONG_SIDE = 128
_BODY_WIDTH, _FINGER_WIDTH, _FACE_WIDTH = 1, 0.4, 0.3
"""Line widths in pixels at `_REFERENCE_LONG_SIDE`."""


def _build_palette(color_count: int) -> np.ndarray:
    """Return [color_count, 3] RGB values in [0, 255], with consecutive hues a golden angle apart."""
    hues = (index * _GOLDEN_ANGLE % 1 for index in range(color_count))
    return 255 * np.array([colorsys.hsv_to_rgb(hue, _SATURATION, 1) for hue in hues])


_LIMB_EDGES = BODY_EDGES + FINGER_EDGES
_EDGES = np.array(_LIMB_EDGES + [(index, index) for index in FACE])  # a zero-length edge is drawn as a dot
_EDGE_COLORS = np.concatenate([_build_palette(len(_LIMB_EDGES)), np.full((len(FACE), 3), 255)])
_EDGE_WIDTHS = np.repeat(
    [_BODY_WIDTH, _FINGER_WIDTH, _FACE_WIDTH], [len(BODY_EDGES), len(FINGER_EDGES), len(FACE)]
)

PART_COLORS = np.concatenate([np.zeros((1, 3)), _build_palette(len(parts.NAMES) - 1)]).astype(np.uint8)
"""uint8 [part_count, 3]: RGB by part index. The background is black."""


def draw_skeleton(keypoints: np.ndarray, canvas: np.ndarray) -> np.ndarray:
    """Draw `keypoints` [308, 3] on the uint8 RGB `canvas` and return it. Brightness encodes confidence."""
    confidence = np.minimum(keypoints[_EDGES, CONFIDENCE_COLUMN].min(1), 1)
    is_visible = confidence >= MIN_CONFIDENCE
    endpoints = keypoints[_EDGES[is_visible], XY_COLUMNS].clip(-_MAX_COORDINATE, _MAX_COORDINATE)
    endpoints = np.rint(endpoints * 2**_SUBPIXEL_BITS).astype(int)
    colors = _EDGE_COLORS[is_visible] * confidence[is_visible, None]
    widths = np.maximum(
        np.rint(_EDGE_WIDTHS[is_visible] * max(canvas.shape) / _REFERENCE_LONG_SIDE), 1
    ).astype(int)
    for (start, end), color, width in zip(endpoints.tolist(), colors.tolist(), widths.tolist(), strict=True):
        cv2.line(canvas, start, end, color, width, cv2.LINE_AA, _SUBPIXEL_BITS)
    return canvas
