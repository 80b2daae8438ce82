"""Finds the active area: the frame without black, colored or blurred borders (a letterbox or pillarbox).

A solid border has one color, and a column's solid fraction is the fraction of its pixels with that color. The
private functions find the left and right borders. The top and bottom borders use the transposed frame.
"""

from collections.abc import Sequence

import numpy as np

from tiktok3k.video.geometry import Crop, Size
from tiktok3k.vision.boxes import BOTTOM_RIGHT, TOP_LEFT

_MIN_ACTIVE_FRACTION = 0.2
"""An axis is not cropped if the active area would be a smaller fraction of it."""
_PERSON_TOLERANCE_FRACTION = 0.05
"""A border may overlap the person's box by this fraction of the frame."""

_SAMPLED_ROW_COUNT = 96  # approximate
_BORDER_SAMPLE_WIDTH = 2
"""The number of outermost columns whose median is the border's gray level."""
_NOISE_LEVEL = 4
"""The largest difference in gray levels that counts as noise."""
_MAX_GRADIENT = 64

# Solid borders. Widths and offsets are in pixels.
_MIN_SOLID_WIDTH = 2
_SEARCH_END_MARGIN = 8
_RINGING_WIDTH = 4
"""Compression causes ripples (ringing) next to an edge, so the border is tested this far outside it."""
_INSIDE_OFFSET = 2
_MIN_SOLID_FRACTION = 0.93
_MIN_MEAN_SOLID_FRACTION = 0.8
"""Over the whole border, which may contain a caption."""
_MIN_SOLID_FRACTION_DROP = 0.25
"""From just outside the border's edge to `_INSIDE_OFFSET` inside it."""
_INSIDE_GRADIENT_OFFSETS = (3, 6)
_MIN_EDGE_GRADIENT = 2
_MIN_EDGE_GRADIENT_RATIO = 2.5
"""Over the gradient at `_INSIDE_GRADIENT_OFFSETS` from the edge."""

# Blurred borders.
_MIN_BLURRED_WIDTH = 8
_MIN_BLURRED_WIDTH_DIVISOR = 40
"""A blurred border is also at least the frame width divided by this."""
_SYMMETRY_TOLERANCE = 2
_MIN_BOUNDARY_EDGE_FRACTION = 0.3
_MAX_BLURRED_EDGE_FRACTION = 0.02


class EdgeProfile:
    """The column and row statistics of one grayscale frame.

    Attributes:
        size: The frame's size.
        statistics: The results of `_compute_column_statistics` for the x axis and the y axis.
    """

    def __init__(self, gray: np.ndarray) -> None:
        self.size = Size(gray.shape[1], gray.shape[0])
        self.statistics = _compute_column_statistics(gray), _compute_column_statistics(gray.T)


def detect_active_area(profiles: Sequence[EdgeProfile], person_box: np.ndarray | None) -> Crop:
    """Return the frame without its letterbox.

    Args:
        profiles: Of at least one frame, with no cut between them.
        person_box: The person's left, top, right and bottom in pixels, if known. A border that overlaps it is
            a uniform background, such as a wall, and is not cropped.
    """
    spans = []
    for axis, side in enumerate(profiles[0].size):
        statistics = np.array([profile.statistics[axis] for profile in profiles], np.float32).mean(0)
        start, end = _find_active_span(statistics)
        if person_box is not None:
            tolerance = _PERSON_TOLERANCE_FRACTION * side
            start = start if start <= person_box[TOP_LEFT][axis] + tolerance else 0
            end = side if end < person_box[BOTTOM_RIGHT][axis] - tolerance else end
        spans.append((start, end) if end - start >= _MIN_ACTIVE_FRACTION * side else (0, side))
    (left, right), (top, bottom) = spans
    return Crop(left, top, right - left, bottom - top)


def _compute_column_statistics(gray: np.ndarray) -> np.ndarray:
    """Return float16 [4, width].

    For each column, these are the fraction of pixels at the left border's gray level, the same for the right
    border, the fraction of edge pixels, and the mean clipped gradient from the previous column.
    """
    rows = gray[:: max(1, len(gray) // _SAMPLED_ROW_COUNT)].astype(np.int16)
    matches_left, matches_right = (
        np.abs(rows - np.median(border)) <= _NOISE_LEVEL
        for border in (rows[:, :_BORDER_SAMPLE_WIDTH], rows[:, -_BORDER_SAMPLE_WIDTH:])
    )
    gradient = np.abs(np.diff(rows, axis=1, prepend=rows[:, :1]))
    per_pixel = matches_left, matches_right, gradient > _NOISE_LEVEL, np.minimum(gradient, _MAX_GRADIENT)
    return np.array([values.mean(0) for values in per_pixel], np.float16)


def _find_active_span(statistics: np.ndarray) -> tuple[int, int]:
    """Return the columns [start, end) inside any solid borders and then any blurred borders."""
    left_solid_fraction, right_solid_fraction, edge_fraction, gradient = statistics
    width = len(gradient)
    start = _find_solid_border_width(left_solid_fraction, gradient)
    end = width - _find_solid_border_width(right_solid_fraction[::-1], _mirror_differences(gradient))
    if end - start < _MIN_ACTIVE_FRACTION * width:
        return 0, width
    blurred_width = _find_blurred_border_width(edge_fraction[start:end], gradient[start:end])
    return start + blurred_width, end - blurred_width


def _find_solid_border_width(solid_fraction: np.ndarray, gradient: np.ndarray) -> int:
    """Return the width of a single-color left border that ends at a sharp vertical edge, or 0."""
    widths = np.arange(_MIN_SOLID_WIDTH, len(solid_fraction) - _SEARCH_END_MARGIN)
    outside = np.maximum(widths - _RINGING_WIDTH, 0)
    is_solid_at_edge = solid_fraction[outside] >= _MIN_SOLID_FRACTION
    is_mostly_solid = np.cumsum(solid_fraction)[outside] >= _MIN_MEAN_SOLID_FRACTION * (outside + 1)
    solid_fraction_drop = solid_fraction[outside] - solid_fraction[widths + _INSIDE_OFFSET]
    has_content_inside = solid_fraction_drop >= _MIN_SOLID_FRACTION_DROP
    inside_gradient = np.minimum(*(gradient[widths + offset] for offset in _INSIDE_GRADIENT_OFFSETS))
    is_sharp = gradient[widths] >= _MIN_EDGE_GRADIENT + _MIN_EDGE_GRADIENT_RATIO * inside_gradient
    is_peak = _is_local_maximum(gradient, widths)
    is_boundary = is_solid_at_edge & is_mostly_solid & has_content_inside & is_sharp & is_peak
    return int(widths[is_boundary][0]) if is_boundary.any() else 0


def _find_blurred_border_width(edge_fraction: np.ndarray, gradient: np.ndarray) -> int:
    """Return the width of each of two symmetric borders that contain no edges, or 0."""
    min_width = max(_MIN_BLURRED_WIDTH, len(gradient) // _MIN_BLURRED_WIDTH_DIVISOR)
    widths = np.arange(min_width, int(len(gradient) * (1 - _MIN_ACTIVE_FRACTION) / 2))
    mirrored = _mirror_differences(edge_fraction)
    shifts = range(-_SYMMETRY_TOLERANCE, _SYMMETRY_TOLERANCE + 1)
    right_edge_fraction = np.max([mirrored[widths + shift] for shift in shifts], 0, initial=0)
    has_both_edges = np.minimum(edge_fraction[widths], right_edge_fraction) >= _MIN_BOUNDARY_EDGE_FRACTION
    outside_counts = widths - _RINGING_WIDTH
    outside_edge_fraction = (
        np.cumsum(np.maximum(edge_fraction, mirrored))[outside_counts - 1] / outside_counts
    )
    is_blurred_outside = outside_edge_fraction <= _MAX_BLURRED_EDGE_FRACTION
    is_boundary = has_both_edges & is_blurred_outside & _is_local_maximum(gradient, widths)
    return int(widths[is_boundary][0]) if is_boundary.any() else 0


def _mirror_differences(differences: np.ndarray) -> np.ndarray:
    """Return a statistic of differences from the previous column as it would be for the mirrored frame."""
    return np.roll(differences[::-1], 1)


def _is_local_maximum(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return values[indices] >= np.maximum(values[indices - 1], values[indices + 1])
