"""Pose retargeting: translates and scales a motion to match the person in the reference image.

The reference image shows the person to animate, and the driving keypoints are the motion. A bone is the line
between two adjacent joints. A pose has 308 keypoints.
"""

import numpy as np

from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    INDEX,
    MIN_CONFIDENCE,
    SIDES,
    XY_COLUMNS,
)
from tiktok3k.errors import require
from tiktok3k.video.geometry import Crop, Size

_BONES = [
    [INDEX[f"{side}_{start}"], INDEX[f"{side}_{end}"]]
    for side in SIDES
    for start, end in (
        ("ear", "shoulder"),
        ("shoulder", "hip"),
        ("hip", "knee"),
        ("knee", "ankle"),
        ("shoulder", "elbow"),
    )
]
_TORSO_INDICES = [INDEX[f"{side}_{name}"] for side in SIDES for name in ("shoulder", "hip")]
_MIN_VISIBLE_FRACTION = 0.25
"""A bone counts toward the scale only if it is visible in more than this fraction of the driving frames."""


def compute_retargeting_crop(
    driving_keypoints: np.ndarray, reference_keypoints: np.ndarray, size: Size
) -> Crop:
    """Return the crop of the driving frames in which the dancer has the reference's scale and position.

    Args:
        driving_keypoints: [frames, 308, 3] of x, y and confidence.
        reference_keypoints: [308, 3], in pixels of the reference image.
        size: The size of the reference image.
    """
    scale = _compute_scale(driving_keypoints, reference_keypoints)
    is_visible = (driving_keypoints[..., CONFIDENCE_COLUMN] >= MIN_CONFIDENCE).any(0)
    is_visible &= reference_keypoints[:, CONFIDENCE_COLUMN] >= MIN_CONFIDENCE
    torso_indices = [index for index in _TORSO_INDICES if is_visible[index]] or _TORSO_INDICES
    driving_center = np.mean([_compute_median_position(driving_keypoints[:, i]) for i in torso_indices], 0)
    top_left = driving_center - scale * reference_keypoints[torso_indices, XY_COLUMNS].mean(0)
    return Crop(*(round(value) for value in (*top_left, *np.multiply(size, scale))))


def _compute_scale(driving_keypoints: np.ndarray, reference_keypoints: np.ndarray) -> float:
    """Return driving pixels per reference pixel, from bone lengths: a crouch or raised arm preserves them."""
    driving_lengths = _compute_bone_lengths(driving_keypoints)  # [frames, bones]
    reference_lengths = _compute_bone_lengths(reference_keypoints)  # [bones]
    is_shared = ~np.ma.getmaskarray(reference_lengths)
    is_shared &= driving_lengths.count(0) > _MIN_VISIBLE_FRACTION * len(driving_keypoints)
    require(is_shared.any(), "no bone is visible in both the --reference image and the driving poses")
    return np.ma.median(driving_lengths, axis=0)[is_shared].sum() / reference_lengths[is_shared].sum()


def _compute_bone_lengths(keypoints: np.ndarray) -> np.ma.MaskedArray:
    """Return [..., bones] in pixels, masked where an endpoint is below `MIN_CONFIDENCE`."""
    endpoints = keypoints[..., _BONES, :]  # [..., bones, 2, 3]
    starts, ends = np.moveaxis(endpoints[..., XY_COLUMNS], -2, 0)
    lengths = np.linalg.norm(ends - starts, axis=-1)
    return np.ma.array(lengths, mask=endpoints[..., CONFIDENCE_COLUMN].min(-1) < MIN_CONFIDENCE)


def _compute_median_position(trajectory: np.ndarray) -> np.ndarray:
    """Return the median x and y of [frames, 3] over the confident frames, or else the most confident ones."""
    confidence = trajectory[:, CONFIDENCE_COLUMN]
    return np.median(trajectory[confidence >= min(MIN_CONFIDENCE, confidence.max()), XY_COLUMNS], 0)
