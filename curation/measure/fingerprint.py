"""Computes the fingerprint by which duplicates of a video are found.

A fingerprint is the video reduced to 8x8 grayscale frames at `FINGERPRINT_HZ` per second. A shot is the
frames between two cuts, and its active area is the frame without letterbox borders.
"""

import numpy as np

from curation.measure.measurements import FINGERPRINT_HZ, FINGERPRINT_SIDE


def compute_fingerprint(
    thumbnails: np.ndarray, times_s: np.ndarray, shots: list[tuple[int, ...]]
) -> np.ndarray:
    """Average the active area over a fixed grid in space and time, which removes size, letterbox and fps.

    Args:
        thumbnails: Gray [frame_count, height, width].
        times_s: [frame_count + 1], as `SourceMeasurements.times`.
        shots: The rows of `SourceMeasurements.shots`. A frame outside every shot is used in full.

    Returns:
        float16 [seconds * FINGERPRINT_HZ, 8, 8].
    """
    shape = (FINGERPRINT_SIDE, FINGERPRINT_SIDE)
    cells = np.zeros((len(thumbnails) + 1, *shape), np.float32)
    uncropped_shot = (0, len(thumbnails), 1, 1, 0, 0, 1, 1)
    for start, end, width, height, x, y, active_width, active_height in [uncropped_shot, *shots]:
        row_weights = _build_box_filter(y / height, (y + active_height) / height, thumbnails.shape[1])
        column_weights = _build_box_filter(x / width, (x + active_width) / width, thumbnails.shape[2])
        cells[start + 1 : end + 1] = row_weights @ thumbnails[start:end] @ column_weights.T
    integral = np.cumsum(cells * np.diff(times_s, prepend=0)[:, None, None], axis=0).reshape(len(cells), -1)
    grid_times_s = np.arange(int(times_s[-1] * FINGERPRINT_HZ) + 1) / FINGERPRINT_HZ
    resampled = np.stack([np.interp(grid_times_s, times_s, column) for column in integral.T], -1)
    return (np.diff(resampled, axis=0) * FINGERPRINT_HZ).reshape(-1, *shape).astype(np.float16)


def _build_box_filter(low: float, high: float, pixel_count: int) -> np.ndarray:
    """Return [8, pixel_count] weights that average equal parts of the normalized range [`low`, `high`]."""
    edges = np.linspace(low, high, FINGERPRINT_SIDE + 1)[:, None] * pixel_count
    weights = np.diff((edges - np.arange(pixel_count)).clip(0, 1), axis=0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
