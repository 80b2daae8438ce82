"""Measures the error of reduced-precision predictions against float32 ones."""

import torch
from torch import Tensor

from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, MIN_CONFIDENCE, XY_COLUMNS

ERROR_LIMITS = {"skeleton": 1.0, "seg": 0.01, "depth": 0.005, "normal": 2.0}
"""The largest mean error of a reduced precision, in `ERROR_UNITS`."""
ERROR_UNITS = {"skeleton": "px", "seg": "of the labels", "depth": "of the range", "normal": "degrees"}
_MAX_KEYPOINT_ERROR_PX = 10
"""A heatmap with two equal peaks may flip at any precision, so each keypoint's error is capped."""


def compute_prediction_error(
    task: str, actual: Tensor, expected: Tensor, mask: Tensor | None = None
) -> float:
    """Return the mean error of the predictions `actual`, in the unit `ERROR_UNITS[task]`.

    Args:
        task: The field of `FrameAnnotations` that both hold: skeleton, seg (body parts), depth or normal.
        actual: The predictions to check.
        expected: The reference predictions.
        mask: bool [frames, height, width]: the pixels that count for depth and normals. Defaults to all.
    """
    if task == "skeleton":
        errors = (actual - expected)[..., XY_COLUMNS].norm(dim=-1).clamp(max=_MAX_KEYPOINT_ERROR_PX)
        mask = expected[..., CONFIDENCE_COLUMN] >= MIN_CONFIDENCE
    elif task == "seg":
        errors, mask = (actual != expected).float(), (actual > 0) | (expected > 0)
    elif task == "normal":  # uint8, in which 127.5 encodes 0
        errors = torch.cosine_similarity(actual - 127.5, expected - 127.5, -1).clamp(-1, 1).acos().rad2deg()
    else:
        errors = _compute_depth_errors(actual, expected, mask)
    return float(_select_masked(errors, mask).mean())


def _compute_depth_errors(actual: Tensor, expected: Tensor, mask: Tensor | None) -> Tensor:
    """A frame's constant offset is not counted, because depth is aligned between frames afterward."""
    errors = []
    for index, difference in enumerate(actual - expected):
        frame_mask = None if mask is None else mask[index]
        min_depth, max_depth = _select_masked(expected[index], frame_mask).aminmax()
        errors.append(
            (difference - _select_masked(difference, frame_mask).mean()).abs()
            / (max_depth - min_depth + 1e-9)
        )
    return torch.stack(errors)


def _select_masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values[mask] if mask is not None and mask.any() else values
