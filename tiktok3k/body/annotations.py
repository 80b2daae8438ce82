"""The annotations of one frame: keypoints, body parts, depth and surface normals."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class FrameAnnotations:
    """An annotation model's output for one frame. Depth and normals are undefined where `seg` is 0."""

    skeleton: np.ndarray
    """float32 [308, 3]: the x, y and confidence of each keypoint in `keypoints.NAMES`."""
    seg: np.ndarray
    """uint8 [height, width]: the body-part segmentation, as indices into `parts.NAMES`; 0 is background."""
    depth: np.ndarray
    """float32 [height, width]: larger is farther."""
    normal: np.ndarray
    """uint8 [height, width, 3]: the unit surface normal, stored as (XYZ + 1) * 127.5."""

    @classmethod
    def create_empty(cls, skeleton: np.ndarray, shape: tuple[int, ...]) -> "FrameAnnotations":
        """Return `skeleton` with all-zero images of `shape` (height, width)."""
        return cls(
            skeleton, np.zeros(shape, np.uint8), np.zeros(shape, np.float32), np.zeros((*shape, 3), np.uint8)
        )


MAP_NAMES = ("skeleton", "seg", "depth", "normal")
"""The fields of `FrameAnnotations`. Each can be drawn as an image, a map, that conditions the video model."""
