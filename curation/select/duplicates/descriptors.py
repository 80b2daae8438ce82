"""Describes time windows of a fingerprint so that speed, crop, zoom and mirroring change them little.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. A peak is a time at which the
acceleration of the pixel values has a local maximum. An image moment is a sum over a frame, weighted by a
polynomial of the position times a Gaussian envelope.

A window runs from one peak to another and has a fixed number of time steps, which removes speed. Each step
holds moments of the frame difference about the centroid of motion, in units of the motion's extent, which
removes most of the crop. The moments are even in x, which removes mirroring.
"""

from typing import NamedTuple

import numpy as np

from curation.measure.measurements import FINGERPRINT_HZ
from curation.select.duplicates.sampling import interpolate_frames, smooth_over_time

MIN_WINDOW_FRAMES = 1.5 * FINGERPRINT_HZ
MAX_WINDOW_FRAMES = 4 * FINGERPRINT_HZ
MAX_WINDOWS_PER_PEAK = 7
STEP_COUNT = 12
MOMENT_ORDERS = ((0, 0), (1, 0), (2, 0), (0, 2), (1, 2))
"""The order in y and in x of each moment."""
DESCRIPTOR_SIZE = STEP_COUNT * len(MOMENT_ORDERS)
PEAK_SIGMA_FRAMES = 1.1
BAND_PASS_SIGMA_FRAMES = 1.9
MIN_PEAK_RESPONSE = 0.1
"""In gray levels. Weaker responses are compression noise in a static scene."""
CENTROID_SIGMA_FRAMES = 8.0
MIN_POSITION_VARIANCE = 0.2
"""In squared pixels. It keeps the envelope wider than one pixel."""
ENVELOPE_SCALE = 1.8
"""The width of the moments' Gaussian envelope, in standard deviations of the motion's position."""

_PIXEL_CENTERS = np.arange(8, dtype=np.float32)
_AXIS_BLUR = np.exp(-0.5 * (_PIXEL_CENTERS[:, None] - _PIXEL_CENTERS) ** 2)
_AXIS_BLUR /= _AXIS_BLUR.sum(0)
_FRAME_BLUR = np.kron(_AXIS_BLUR, _AXIS_BLUR)
_PIXEL_COORDINATES = np.indices((8, 8), np.float32).reshape(2, 64)
_POSITION_POWERS = np.vstack([np.ones(64, np.float32), _PIXEL_COORDINATES, _PIXEL_COORDINATES**2]).T
_WEIGHT_COLUMN, _POSITION_COLUMNS, _SQUARE_COLUMNS = slice(0, 1), slice(1, 3), slice(3, 5)
"""The columns of `_POSITION_POWERS`: 1, then y and x, then their squares."""
_Y_ORDERS, _X_ORDERS = np.array(MOMENT_ORDERS).T
_STEP_FRACTIONS = np.linspace(0, 1, STEP_COUNT + 1, dtype=np.float32)


class Windows(NamedTuple):
    """The windows of one fingerprint."""

    spans: np.ndarray
    """[windows, 2]: the first and the last frame, both fractional."""
    descriptors: np.ndarray
    """[windows, DESCRIPTOR_SIZE]."""


def describe_windows(fingerprint: np.ndarray) -> Windows:
    """Return the windows of `fingerprint` [frame_count, 8, 8]; none if it is too short or static."""
    if len(fingerprint) <= MIN_WINDOW_FRAMES:
        return Windows(np.zeros((0, 2), np.float32), np.zeros((0, DESCRIPTOR_SIZE), np.float32))
    frames = smooth_over_time(fingerprint.reshape(-1, 64).astype(np.float32), PEAK_SIGMA_FRAMES)
    spans = _pair_peaks(_detect_peaks(frames))
    # The cumulative sum makes each step's moments one difference, whatever the step's length.
    trajectory = np.cumulative_sum(_compute_moments(np.diff(frames, axis=0)), axis=0, include_initial=True)
    starts, ends = spans.T[..., None]
    frame_indices = starts + (ends - starts) * _STEP_FRACTIONS
    steps = np.diff(interpolate_frames(trajectory, frame_indices), axis=1)  # [windows, STEP_COUNT, moments]
    steps /= np.sqrt(np.einsum("wsm,wsm->wm", steps, steps))[:, None] + 1e-6
    return Windows(spans, steps.reshape(len(spans), DESCRIPTOR_SIZE))


def _detect_peaks(frames: np.ndarray) -> np.ndarray:
    """Return the fractional indices at which the acceleration of `frames` [frame_count, 64] peaks."""
    band = (frames - smooth_over_time(frames, BAND_PASS_SIGMA_FRAMES)) @ _FRAME_BLUR
    response = np.sqrt(np.einsum("tc,tc->t", band, band))
    rise, fall = response[1:-1] - response[:-2], response[1:-1] - response[2:]
    peaks = np.flatnonzero((rise > 0) & (fall >= 0) & (response[1:-1] >= MIN_PEAK_RESPONSE))
    rise, fall = rise[peaks], fall[peaks]
    return (peaks + 1 + 0.5 * (rise - fall) / (rise + fall)).astype(np.float32)  # the parabola's vertex


def _pair_peaks(peak_indices: np.ndarray) -> np.ndarray:
    """Return the [windows, 2] spans from each of `peak_indices` to the next few at a permitted distance."""
    ends = np.searchsorted(peak_indices, peak_indices + MIN_WINDOW_FRAMES)[:, None]
    ends = ends + np.arange(MAX_WINDOWS_PER_PEAK)
    is_valid = ends < np.searchsorted(peak_indices, peak_indices + MAX_WINDOW_FRAMES)[:, None]
    return np.column_stack([peak_indices[is_valid.nonzero()[0]], peak_indices[ends[is_valid]]])


def _compute_moments(differences: np.ndarray) -> np.ndarray:
    """Return the [frame_count, moments] Gauss-Hermite moments of `differences` [frame_count, 64]."""
    energy = differences**2 + 1e-6
    sums = energy @ _POSITION_POWERS
    # The square root limits the weight of flashes and cuts.
    sums = smooth_over_time(sums / np.sqrt(sums[:, _WEIGHT_COLUMN]), CENTROID_SIGMA_FRAMES)
    centroid = sums[:, _POSITION_COLUMNS] / sums[:, _WEIGHT_COLUMN]
    variance = sums[:, _SQUARE_COLUMNS] / sums[:, _WEIGHT_COLUMN] - centroid**2
    deviation = np.sqrt(np.abs(variance) + MIN_POSITION_VARIANCE)
    widths = ENVELOPE_SCALE * deviation
    z = (_PIXEL_CENTERS - centroid[..., None]) / widths[..., None]  # [frame_count, 2, 8]
    envelope = np.exp(-0.5 * z * z)
    basis = np.stack([envelope, z * envelope, (z * z - 0.5) * envelope], axis=2)  # [frame_count, 2, 3, 8]
    y_basis, x_basis = basis.swapaxes(0, 1)
    moments = y_basis @ differences.reshape(-1, 8, 8) @ x_basis.swapaxes(1, 2)
    return moments[:, _Y_ORDERS, _X_ORDERS]
