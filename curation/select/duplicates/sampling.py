"""Temporal filtering and interpolation of fingerprints and of signals derived from them.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second.
"""

import numpy as np


def smooth_over_time(signal: np.ndarray, sigma_frames: float) -> np.ndarray:
    """Apply a Gaussian filter along the first axis of the float32 `signal` [frame_count, channels]."""
    import cv2  # its import is slow, and most runs compare no videos

    return cv2.GaussianBlur(signal, (1, 0), sigmaX=0, sigmaY=sigma_frames, borderType=cv2.BORDER_REFLECT)


def interpolate_frames(signal: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    """Interpolate `signal` [frame_count, channels] linearly at `frame_indices`, clamped to its range."""
    lower = frame_indices.astype(np.intp).clip(0, len(signal) - 2)
    fraction = (frame_indices - lower).clip(0, 1).astype(np.float32)[..., None]
    before = signal.take(lower, axis=0)
    return before + fraction * (signal.take(lower + 1, axis=0) - before)
