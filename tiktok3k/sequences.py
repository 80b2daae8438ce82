"""Runs of consecutive true values, and sliding windows, over arrays."""

from functools import lru_cache

import numpy as np


def find_true_runs(flags: np.ndarray) -> list[tuple[int, int]]:
    """Return the [start, end) of each run of true values in the 1D array `flags`."""
    padded = np.concatenate([[False], flags.astype(bool), [False]])
    boundaries = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return list(zip(boundaries[::2], boundaries[1::2], strict=True))


def build_sliding_windows(values: np.ndarray, radius: int) -> np.ndarray:
    """Return centered windows along axis 0, as [*values.shape, 2 * radius + 1], with symmetric padding."""
    padded = values[_get_padded_indices(len(values), radius)]
    shape, strides = (*values.shape, 2 * radius + 1), (*padded.strides, padded.strides[0])
    return np.lib.stride_tricks.as_strided(padded, shape, strides, writeable=False)


def compute_running_median(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the median of each window of `build_sliding_windows`."""
    return np.sort(build_sliding_windows(values, radius))[..., radius]


@lru_cache(maxsize=1024)
def _get_padded_indices(length: int, radius: int) -> np.ndarray:
    """Padding costs more than the windows of a short array do, so the indices are cached."""
    return np.pad(np.arange(length), radius, "symmetric")
