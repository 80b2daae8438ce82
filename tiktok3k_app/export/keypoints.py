"""Array operations that the keypoint export formats share. A layout lists a format's point names."""

from collections.abc import Sequence

import numpy as np

from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, MIN_CONFIDENCE
from tiktok3k.body.layouts import select_points
from tiktok3k_app.export.clip import ExportedClip

_DECIMAL_COUNT = 2


def select_confident_points(clip: ExportedClip, layout: Sequence[str]) -> np.ndarray:
    """Return float64 [frame_count, len(layout), 3], with zeros for points below `MIN_CONFIDENCE`."""
    points = select_points(clip.keypoints, layout)
    return np.where(points[..., [CONFIDENCE_COLUMN]] >= MIN_CONFIDENCE, points, 0)


def flatten_coordinates(coordinates: np.ndarray) -> list[float]:
    """Return `coordinates` as a flat list, rounded for JSON."""
    return coordinates.round(_DECIMAL_COUNT).ravel().tolist()
