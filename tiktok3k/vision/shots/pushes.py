"""The fit of a push, a video transition in which the next shot (scene) slides the previous one out."""

from functools import cache
from typing import NamedTuple

import numpy as np


class PushFit(NamedTuple):
    """How well a push between the first and the last frame explains the frames between them."""

    error_ratio: float
    """The squared error of the best-fitting frame near mid-push, relative to the error without motion."""
    progress: np.ndarray
    """[frame_count]: the fraction of each frame that the next shot covers."""


_MIN_PROGRESS, _MAX_PROGRESS = 0.25, 0.75
"""The range of mid-push."""
_ERROR_REGULARIZER = 20.0
"""In squared gray levels."""


def fit_push(frames: np.ndarray, first: np.ndarray, last: np.ndarray, is_dynamic: np.ndarray) -> PushFit:
    """Match `frames` against every offset of a push from `first` to `last`, in four directions.

    Args:
        frames: Grayscale, float32 [frame_count, side, side].
        first: float32 [side, side].
        last: float32 [side, side].
        is_dynamic: bool [side, side], false on a static overlay or a letterbox.
    """
    side = len(first)
    indices = _build_push_indices(side)
    templates = np.concatenate([first, last], axis=None).take(indices)
    mask = is_dynamic.ravel().astype(np.float32)
    weights = np.tile(mask, 2).take(indices) * mask
    weighted_templates = weights * templates
    pixels = frames.reshape(len(frames), -1)
    squared_errors = (
        pixels**2 @ weights.T - 2 * pixels @ weighted_templates.T + np.vecdot(weighted_templates, templates)
    )
    # An offset with little overlap is charged the frames' variance, so that it does not fit by chance.
    errors = (squared_errors + side * pixels.var()) / (weights.sum(1) + side) + _ERROR_REGULARIZER
    errors = errors.reshape(len(frames), -1, side + 1)  # [frame, direction, offset]
    mid_push_errors = errors[..., round(_MIN_PROGRESS * side) : round(_MAX_PROGRESS * side) + 1].min(-1)
    ratios = mid_push_errors / np.minimum(errors[..., 0], errors[..., -1])
    direction = ratios.min(0).argmin()
    return PushFit(float(ratios.min()), errors[:, direction].argmin(-1) / side)


@cache
def _build_push_indices(side: int) -> np.ndarray:
    """Return [4 * (side + 1), side * side]: per direction and offset, indices into two images."""
    first, last = np.arange(2 * side * side).reshape(2, side, side)
    indices = []
    for turn_count in range(4):
        strip = np.vstack([np.rot90(first, turn_count), np.rot90(last, turn_count)])
        indices += [
            np.rot90(strip[offset : offset + side], -turn_count).ravel() for offset in range(side + 1)
        ]
    return np.array(indices)
