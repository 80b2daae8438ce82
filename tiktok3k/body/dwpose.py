"""Draws keypoints in the style of the pose estimator DWPose, which most pose-conditioned video models expect.

    image = draw_dwpose(keypoints, np.zeros((height, width, 3), np.uint8))

Limbs are ellipses at 60% brightness, finger bones are lines, and points are circles. As in DWPose, nothing is
antialiased and coordinates are truncated to whole pixels.
"""

import colorsys
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    INDEX,
    MIN_CONFIDENCE,
    SIDES,
)
from tiktok3k.body.layouts import FACE, HANDS, OPENPOSE_BODY, select_points

type Color = tuple[float, ...]

_LIMB_BRIGHTNESS = 0.6
_MAX_COORDINATE = 1e4
"""Points farther from the origin, in pixels, are treated as missing."""
_DWPOSE_SHORT_SIDE_PX = 512
"""The resolution at which the models ControlNet and Champ run DWPose, whose strokes have a fixed size."""

_NECK = "left_shoulder right_shoulder"  # in a layout (a tuple of points), these stand for their mean
_BODY_LIMBS = (
    (_NECK, "right_shoulder"),
    (_NECK, "left_shoulder"),
    *pairwise(("right_shoulder", "right_elbow", "right_wrist")),
    *pairwise(("left_shoulder", "left_elbow", "left_wrist")),
    *pairwise((_NECK, "right_hip", "right_knee", "right_ankle")),
    *pairwise((_NECK, "left_hip", "left_knee", "left_ankle")),
    *pairwise((_NECK, "nose", "right_eye", "right_ear")),
    *pairwise(("nose", "left_eye", "left_ear")),
)
_LEFT_TOES, _RIGHT_TOES = (f"{side}_big_toe {side}_small_toe" for side in SIDES)
_WAN_BODY = (*OPENPOSE_BODY, _LEFT_TOES, _RIGHT_TOES)  # for the video model Wan2.2-Animate
_WAN_LIMBS = (*_BODY_LIMBS, ("left_ankle", _LEFT_TOES), ("right_ankle", _RIGHT_TOES))
_HAND_BONES = tuple((0 if joint % 4 == 1 else joint - 1, joint) for joint in range(1, len(HANDS["left"])))
"""Each finger is a chain of four points from the wrist, which is point 0."""


def _build_hue_circle(color_count: int) -> tuple[Color, ...]:
    """Return `color_count` saturated RGB colors with evenly spaced hues, starting at red."""
    colors = (colorsys.hsv_to_rgb(index / color_count, 1, 1) for index in range(color_count))
    return tuple(tuple(round(255 * channel) for channel in color) for color in colors)


_BODY_COLORS = _build_hue_circle(len(OPENPOSE_BODY))
_HAND_BONE_COLORS = _build_hue_circle(len(_HAND_BONES))
_HAND_POINT_COLORS = ((0, 0, 255),) * len(HANDS["left"])
_FACE_POINT_COLORS = ((255, 255, 255),) * len(FACE)


class StrokeSizes(NamedTuple):
    """Sizes in pixels."""

    body_radius: int
    """Of a body point, and of a limb at its middle."""
    hand_bone_width: int
    hand_radius: int
    face_radius: int


@dataclass(frozen=True, kw_only=True)
class PoseStyle:
    """A variant of the DWPose image."""

    body: tuple[str, ...]
    """The body points, as a layout of `tiktok3k.body.layouts`."""
    limbs: tuple[tuple[int, int], ...]
    """Pairs of indices into `body`."""
    colors: tuple[Color, ...]
    """RGB. Body point i and limb i both have color i."""
    face: tuple[str, ...]
    substitutes: tuple[tuple[str, str], ...] = ()
    """Pairs of a keypoint, and the one that replaces it where its confidence is 0."""
    min_confidence: float
    compute_stroke_sizes: Callable[[int], StrokeSizes]
    """Takes the short side of the image, in pixels."""


def _find_limb_indices(
    body: tuple[str, ...], limbs: tuple[tuple[str, str], ...]
) -> tuple[tuple[int, int], ...]:
    return tuple((body.index(start), body.index(end)) for start, end in limbs)


def _compute_dwpose_stroke_sizes(short_side: int) -> StrokeSizes:
    sizes = StrokeSizes(body_radius=4, hand_bone_width=2, hand_radius=4, face_radius=3)
    return StrokeSizes(*(max(round(size * short_side / _DWPOSE_SHORT_SIDE_PX), 1) for size in sizes))


def _compute_wan_stroke_sizes(short_side: int) -> StrokeSizes:
    body_radius = max(short_side // 200 - 1, 1)
    hand_size = max(body_radius // 2, 1)
    return StrokeSizes(body_radius, hand_bone_width=hand_size, hand_radius=hand_size, face_radius=0)


DWPOSE_STYLE = PoseStyle(
    body=OPENPOSE_BODY,
    limbs=_find_limb_indices(OPENPOSE_BODY, _BODY_LIMBS),
    colors=_BODY_COLORS,
    face=FACE,
    min_confidence=MIN_CONFIDENCE,
    compute_stroke_sizes=_compute_dwpose_stroke_sizes,
)
WAN_ANIMATE_STYLE = PoseStyle(
    body=_WAN_BODY,
    limbs=_find_limb_indices(_WAN_BODY, _WAN_LIMBS),
    colors=(*_BODY_COLORS, (200, 200, 0), (100, 100, 0)),
    face=(),
    # The CPU-only annotation model `lite` predicts no small toes.
    substitutes=tuple((f"{side}_small_toe", f"{side}_big_toe") for side in SIDES),
    min_confidence=0.5,
    compute_stroke_sizes=_compute_wan_stroke_sizes,
)
"""What Wan2.2-Animate's preprocessing draws: thinner strokes, feet, and no face points."""


class _Point(NamedTuple):
    x: float
    y: float
    brightness: float


def draw_dwpose(
    keypoints: np.ndarray,
    canvas: np.ndarray,
    *,
    style: PoseStyle = DWPOSE_STYLE,
    weight_by_confidence: bool = False,
) -> np.ndarray:
    """Draw one person on `canvas`, and return it.

    Args:
        keypoints: [308, 3]: x and y in pixels of `canvas`, and confidence.
        canvas: uint8 RGB [height, width, 3], contiguous and normally black.
        style: `DWPOSE_STYLE` or `WAN_ANIMATE_STYLE`.
        weight_by_confidence: As the MimicMotion model expects, multiply a point's color by its confidence,
            and a limb's by the confidences of both its points.
    """
    sizes = style.compute_stroke_sizes(min(canvas.shape[:2]))
    for name, substitute in style.substitutes:
        if not keypoints[INDEX[name], CONFIDENCE_COLUMN]:
            keypoints = keypoints.copy()
            keypoints[INDEX[name]] = keypoints[INDEX[substitute]]
    layout = (*style.body, *HANDS["left"], *HANDS["right"], *style.face)
    points = _list_points(select_points(keypoints, layout), style.min_confidence, weight_by_confidence)
    hand_start, hand_length = len(style.body), len(HANDS["left"])
    face_start = hand_start + 2 * hand_length

    for (start_index, end_index), color in zip(style.limbs, style.colors, strict=False):
        if (start := points[start_index]) and (end := points[end_index]):
            _draw_limb(canvas, start, end, color, sizes.body_radius)
    _draw_points(canvas, points[:hand_start], style.colors, sizes.body_radius)
    for offset in (hand_start, hand_start + hand_length):
        _draw_hand(canvas, points[offset : offset + hand_length], sizes)
    _draw_points(canvas, points[face_start:], _FACE_POINT_COLORS, sizes.face_radius)
    return canvas


def _list_points(
    points: np.ndarray, min_confidence: float, weight_by_confidence: bool
) -> list[_Point | None]:
    """Convert `points` [point_count, 3] to Python values, which OpenCV takes faster. None is missing."""
    return [
        _Point(x, y, min(confidence, 1) if weight_by_confidence else 1)
        if confidence >= min_confidence and abs(x) + abs(y) < _MAX_COORDINATE  # false for NaN
        else None
        for x, y, confidence in points.tolist()
    ]


def _draw_limb(canvas: np.ndarray, start: _Point, end: _Point, color: Color, radius: int) -> None:
    center = int((start.x + end.x) / 2), int((start.y + end.y) / 2)
    delta_x, delta_y = start.x - end.x, start.y - end.y
    half_length, angle_deg = math.hypot(delta_x, delta_y) / 2, math.degrees(math.atan2(delta_y, delta_x))
    outline = np.asarray(cv2.ellipse2Poly(center, (int(half_length), radius), int(angle_deg), 0, 360, 1))
    cv2.fillConvexPoly(
        canvas, outline, _scale_color(color, _LIMB_BRIGHTNESS * start.brightness * end.brightness)
    )


def _draw_hand(canvas: np.ndarray, points: list[_Point | None], sizes: StrokeSizes) -> None:
    for (start_index, end_index), color in zip(_HAND_BONES, _HAND_BONE_COLORS, strict=True):
        if (start := points[start_index]) and (end := points[end_index]):
            endpoints = (int(start.x), int(start.y)), (int(end.x), int(end.y))
            cv2.line(
                canvas,
                *endpoints,
                _scale_color(color, start.brightness * end.brightness),
                sizes.hand_bone_width,
            )
    _draw_points(canvas, points, _HAND_POINT_COLORS, sizes.hand_radius)


def _draw_points(
    canvas: np.ndarray, points: list[_Point | None], colors: tuple[Color, ...], radius: int
) -> None:
    for point, color in zip(points, colors, strict=False):
        if point:
            cv2.circle(
                canvas,
                (int(point.x), int(point.y)),
                radius,
                _scale_color(color, point.brightness),
                cv2.FILLED,
            )


def _scale_color(color: Color, brightness: float) -> Color:
    return color if brightness == 1 else tuple(int(channel * brightness) for channel in color)
