"""Estimates the crop and mirroring between two fingerprints, and resamples both to their common region.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. The
background is the mean frame.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

EDGE_STEP = 0.04
"""The spacing of the candidate crop edges, as a fraction of the frame's side."""
MAX_CROP_FRACTION = 0.44
"""The largest fraction of the width, or of the height, of one video that the other may lack."""
GRID_SIZE = 4
"""The samples per axis in the common region. Finer detail differs between crops through aliasing."""
KERNEL_SIGMA = 0.5
"""The standard deviation of each sample's Gaussian kernel, in sample spacings."""
BACKGROUND_WEIGHT = 0.5
"""Relative to the motion, in the score of a crop."""
SEARCH_ITERATION_COUNT = 3
_SUBPIXEL_COUNT = 16
"""The positions per fingerprint pixel at which a kernel is evaluated."""


class Geometry(NamedTuple):
    """Each matrix is [64, GRID_SIZE**2], and maps flattened frames to samples of the common region."""

    first_projection: np.ndarray
    second_projection: np.ndarray


class _AxisCrops(NamedTuple):
    """All candidate crops along one axis, and their mirror images in the second half."""

    first: np.ndarray
    second: np.ndarray
    """Both are [crops, GRID_SIZE, 8]."""
    products: np.ndarray
    """[2, 3, crops, 64]: first.T @ second, first.T @ first and second.T @ second.

    The second set is for the background. Its resamplers also subtract the mean along the axis.
    """


def estimate_geometry(differences: Sequence[np.ndarray], frames: Sequence[np.ndarray]) -> Geometry:
    """Return the crop that maximizes the cosine similarity of the motion and of the background.

    Resampling is separable, so one matrix product scores all crops of one axis given those of the other.

    Args:
        differences: The [frame_count, 64] frame differences of both videos.
        frames: Their [frame_count, 64] frames. A small dancer's motion alone does not determine the crop.
    """
    crops = _build_axis_crops()
    backgrounds = [video.mean(0, keepdims=True) - video.mean() for video in frames]
    covariances = np.array([[a.T @ b, a.T @ a, b.T @ b] for a, b in (differences, backgrounds)])
    covariances = covariances.reshape(2, 3, 8, 8, 8, 8).swapaxes(3, 4).reshape(2, 3, 64, 64)  # y y', x x'
    unmirrored = crops.products[:, :, : len(crops.first) // 2]
    x, y = 0, len(crops.first) // 4  # the middle one of the unmirrored crops is the identity
    for _ in range(SEARCH_ITERATION_COUNT):
        x = _select_crop(crops.products @ (covariances.mT @ crops.products[:, :, y, :, None]))
        y = _select_crop(unmirrored @ (covariances @ crops.products[:, :, x, :, None]))
    return Geometry(np.kron(crops.first[y], crops.first[x]).T, np.kron(crops.second[y], crops.second[x]).T)


def _select_crop(inner_products: np.ndarray) -> int:
    """Return the index of the best crop, given [2, 3, crops, 1] in the order of `_AxisCrops.products`."""
    cross, first_energy, second_energy = inner_products.swapaxes(0, 1)
    motion, background = cross / np.sqrt(np.abs(first_energy * second_energy) + 1e-6)
    return int(np.argmax(motion + BACKGROUND_WEIGHT * background))


@cache
def _build_axis_crops() -> _AxisCrops:
    """Enumerate both edges of an axis. A positive offset crops the first video, a negative one the second."""
    limit = round(MAX_CROP_FRACTION / EDGE_STEP)
    offsets = np.array(list(product(range(-limit, limit + 1), repeat=2)))
    margins = np.stack([offsets, -offsets]).clip(min=0)  # [video, crops, edge]
    margins = margins[:, (margins.sum(2) <= limit).all(0)] * EDGE_STEP
    first, second = (np.array([_build_resampler(low, 1 - high) for low, high in rows]) for rows in margins)
    first, second = np.concatenate([first, first]), np.concatenate([second, second[..., ::-1]])
    centered = [resamplers - resamplers.mean(1, keepdims=True) for resamplers in (first, second)]
    products = np.array([[a.mT @ b, a.mT @ a, b.mT @ b] for a, b in ((first, second), centered)])
    return _AxisCrops(first, second, products.reshape(2, 3, -1, 64))


def _build_resampler(low: float, high: float) -> np.ndarray:
    """Return [GRID_SIZE, 8] weights that sample the range [`low`, `high`] of an axis of unit length."""
    positions = (np.arange(8 * _SUBPIXEL_COUNT) + 0.5) / (8 * _SUBPIXEL_COUNT)
    grid_positions = (positions - low) / (high - low) * GRID_SIZE
    kernels = np.exp(-0.5 * ((grid_positions - np.arange(GRID_SIZE)[:, None] - 0.5) / KERNEL_SIGMA) ** 2)
    kernels *= (positions >= low) & (positions <= high)
    weights = kernels.reshape(GRID_SIZE, 8, _SUBPIXEL_COUNT).sum(2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
