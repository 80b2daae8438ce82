"""Smooths keypoints over a clip with filters that see both past and future frames, and so add no lag.

A track is one keypoint's x, y and confidence over time. `FLIP_INDICES` maps each keypoint to its left/right
counterpart.
"""

import cv2
import numpy as np

from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    FLIP_INDICES,
    MIN_CONFIDENCE,
    NAMES,
    XY_COLUMNS,
)
from tiktok3k.sequences import find_true_runs

MAX_GAP_S = 0.3
"""Left/right swaps and detection gaps up to this duration are repaired."""
_MIN_FRAME_COUNT = 5
_INTERPOLATED_CONFIDENCE = MIN_CONFIDENCE + 0.01
_MAX_SWAPPED_DISTANCE_RATIO = 0.5
_MIN_JUMP_TO_MEDIAN_RATIO = 2
"""A swap starts or ends at a step that is this many times the median step, and that swapping would halve."""

_KERNEL_SIGMAS_S = (0.03, 0.06, 0.11)
_MIN_KERNEL_SIGMA_FRAMES = 0.7
_FOURTH_DIFFERENCE_GAIN = 70
"""The variance of the fourth difference of unit white noise."""
_FITTED_NOISE_FRAMES = 0.6
"""A local fit removes the fraction `_FITTED_NOISE_FRAMES / sigma` of the noise variance from its residual."""
_MAX_RESIDUAL_RATIO, _RESIDUAL_RAMP_WIDTH = 3.5, 1.5
"""A fit's weight falls linearly to 0 as the ratio of its residual to the noise approaches the maximum."""

_ARM_TERMS = ("elbow", "wrist", "thumb", "finger", "olecranon", "cubital")  # the last two are at the elbow
_FOOT_TERMS = ("ankle", "toe", "heel")
_SWAP_GROUPS = [
    np.array(
        [
            index
            for index, name in enumerate(NAMES)
            if FLIP_INDICES[index] != index and any(term in name for term in terms)
        ]
    )
    for terms in (
        ("shoulder", "acromion", *_ARM_TERMS),  # the acromion is the tip of the shoulder
        _ARM_TERMS,
        ("hip", "knee", *_FOOT_TERMS),
        ("knee", *_FOOT_TERMS),
        _FOOT_TERMS,
    )
]
"""Sets of keypoint indices whose left and right may be swapped together."""


def smooth_keypoints(raw_keypoints: np.ndarray, fps: float) -> np.ndarray:
    """Fix left/right swaps, fill short gaps, and smooth [frames, 308 keypoints, 3] of x, y, confidence."""
    if len(raw_keypoints) < _MIN_FRAME_COUNT:
        return raw_keypoints
    keypoints, max_gap_frames = raw_keypoints.astype(np.float64), round(MAX_GAP_S * fps)
    for group in _SWAP_GROUPS:
        _fix_left_right_swaps(keypoints, group, max_gap_frames)
    detected_indices = np.flatnonzero((keypoints[..., CONFIDENCE_COLUMN] >= MIN_CONFIDENCE).any(0))
    for index in detected_indices:
        _interpolate_gaps(keypoints[:, index], max_gap_frames)
    if len(detected_indices):
        keypoints[:, detected_indices, XY_COLUMNS] = _smooth_tracks(keypoints[:, detected_indices], fps)
    return keypoints.astype(np.float32)


def _fix_left_right_swaps(keypoints: np.ndarray, group: np.ndarray, max_gap_frames: int) -> None:
    """Swap sides in place between two jumps that exchanging left and right would mostly remove."""
    previous, current, swapped = (
        keypoints[:-1, group],
        keypoints[1:, group],
        keypoints[1:, FLIP_INDICES[group]],
    )
    weights = np.minimum(previous, np.minimum(current, swapped))[..., CONFIDENCE_COLUMN]
    distances, swapped_distances = (
        (np.linalg.norm((points - previous)[..., XY_COLUMNS], axis=-1) * weights).sum(1)
        for points in (current, swapped)
    )
    is_jump = swapped_distances < _MAX_SWAPPED_DISTANCE_RATIO * distances
    is_jump &= distances > _MIN_JUMP_TO_MEDIAN_RATIO * np.median(distances)
    jump_indices = (1 + np.flatnonzero(is_jump)).tolist()
    while len(jump_indices) > 1:
        start = jump_indices.pop(0)
        if jump_indices[0] - start <= max_gap_frames:
            end = jump_indices.pop(0)
            keypoints[start:end, group] = keypoints[start:end, FLIP_INDICES[group]]


def _interpolate_gaps(track: np.ndarray, max_gap_frames: int) -> None:
    for start, end in find_true_runs(track[:, CONFIDENCE_COLUMN] < MIN_CONFIDENCE):
        if start > 0 and end < len(track) and end - start <= max_gap_frames:
            track[start:end] = np.linspace(track[start - 1], track[end], end - start + 2)[1:-1]
            track[start:end, CONFIDENCE_COLUMN] = _INTERPOLATED_CONFIDENCE


def _smooth_tracks(tracks: np.ndarray, fps: float) -> np.ndarray:
    """Blend in local quadratic fits of increasing bandwidth wherever the residual is at the noise level.

    A stationary keypoint is thus averaged over many frames, and a fast one over few.
    """
    positions, confidences = tracks[..., XY_COLUMNS], tracks[..., CONFIDENCE_COLUMN:]
    is_confident = confidences >= MIN_CONFIDENCE
    weights = np.where(is_confident, confidences**2, 1e-6)
    noise_variance = _estimate_noise_variance(positions, is_confident)
    smoothed = positions
    for sigma_s in _KERNEL_SIGMAS_S:
        sigma = max(sigma_s * fps, _MIN_KERNEL_SIGMA_FRAMES)
        fit = _fit_local_quadratics(positions, weights, sigma)
        residuals = np.square(fit - positions).sum(-1, keepdims=True)
        residuals = _sum_over_time(residuals * weights, 2 * sigma) / _sum_over_time(weights, 2 * sigma)
        expected_residuals = noise_variance * (1 - _FITTED_NOISE_FRAMES / sigma)
        blend = np.clip((_MAX_RESIDUAL_RATIO - residuals / expected_residuals) / _RESIDUAL_RAMP_WIDTH, 0, 1)
        blend = _sum_over_time(blend, 1) / _sum_over_time(np.ones_like(blend), 1)
        smoothed = smoothed + blend * (fit - smoothed)
    return np.where(is_confident, smoothed, positions)


def _estimate_noise_variance(positions: np.ndarray, is_confident: np.ndarray) -> np.ndarray:
    """Return [1, keypoints, 1], from fourth differences, to which smooth motion contributes little."""
    energies = np.square(np.diff(positions, 4, axis=0)).sum(-1, keepdims=True) / _FOURTH_DIFFERENCE_GAIN
    # Use the lower quartile, since a hand may move fast for half of the clip.
    sorted_energies = np.sort(np.where(is_confident[2:-2], energies, np.inf), axis=0)
    quartile = np.take_along_axis(sorted_energies, is_confident[2:-2].sum(0, keepdims=True) // 4, 0)
    return np.nan_to_num(quartile, posinf=0) / -np.log(0.75) + 1e-6  # the mean of an exponential distribution


def _fit_local_quadratics(positions: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Return at each frame the value of the weighted least-squares quadratic around it, by Cramer's rule."""
    s0, s1, s2, s3, s4 = (_sum_over_time(weights, sigma, power) for power in range(5))
    s2, s4 = s2 + 1e-9 * s0, s4 + 1e-9 * s0
    cofactors = s2 * s4 - s3 * s3, s2 * s3 - s1 * s4, s1 * s3 - s2 * s2
    moments = [_sum_over_time(weights * positions, sigma, power) for power in range(3)]
    determinant = cofactors[0] * s0 + cofactors[1] * s1 + cofactors[2] * s2
    return sum(cofactor * moment for cofactor, moment in zip(cofactors, moments, strict=True)) / determinant


def _sum_over_time(values: np.ndarray, sigma: float, power: int = 0) -> np.ndarray:
    """Correlate axis 0 with an unnormalized Gaussian of `sigma` frames times (offset / sigma) ** `power`."""
    offsets = np.arange(-np.ceil(3 * sigma), np.ceil(3 * sigma) + 1) / sigma
    kernel = np.exp(-(offsets**2) / 2) * offsets**power
    columns = np.ascontiguousarray(values, np.float64).reshape(len(values), -1)
    return cv2.sepFilter2D(columns, -1, np.ones(1), kernel, borderType=cv2.BORDER_CONSTANT).reshape(
        values.shape
    )
