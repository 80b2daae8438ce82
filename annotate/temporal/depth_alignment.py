"""Aligns the scale and shift of depth over a clip, because models estimate them independently per frame."""

from typing import NamedTuple

import cv2
import numpy as np

from tiktok3k.body.annotations import FrameAnnotations

DRIFT_TIME_SCALE_S = 1.0
"""Changes of scale and shift that are slower than this are preserved."""
_STRIDE = 6
"""Images are subsampled by this factor."""
_MIN_SHARED_PIXEL_COUNT = 20


class _FrameStatistics(NamedTuple):
    """Depth statistics of the shared pixels: those with the same body part as in the previous frame."""

    previous_median: float
    """NaN if too few pixels are shared."""
    median: float
    """NaN if the frame has no foreground."""
    log_scale_ratio: float


class DepthAligner:
    """Estimates the change of depth scale and shift between consecutive frames.

    It compares only pixels of the same body part in both frames, so real limb motion in depth is preserved.
    """

    def __init__(self) -> None:
        self._previous: tuple[np.ndarray, np.ndarray] | None = None
        self._statistics: list[_FrameStatistics] = []

    def add_frame(self, annotations: FrameAnnotations) -> None:
        """Add the next frame of the clip."""
        seg = annotations.seg[::_STRIDE, ::_STRIDE].copy()  # body-part ids, 0 for background
        depth = annotations.depth[::_STRIDE, ::_STRIDE].copy()
        self._statistics.append(self._compare_with_previous(seg, depth))
        self._previous = seg, depth

    def align_ranges(self, ranges: np.ndarray, fps: float) -> np.ndarray:
        """Align `ranges`, [frames, 2] of minimum and maximum depth. Stored depth is relative to them."""
        previous_medians, medians, log_scale_ratios = np.array(self._statistics, np.float64).T
        valid_indices = np.flatnonzero(np.isfinite(medians))
        if not len(valid_indices):
            return ranges
        medians = np.interp(np.arange(len(medians)), valid_indices, medians[valid_indices])
        log_scales = np.cumsum(log_scale_ratios)
        gains = np.exp(_apply_low_pass(log_scales, fps) - log_scales)
        aligned_medians = np.cumsum(
            np.nan_to_num(np.roll(gains, 1) * (previous_medians - np.roll(medians, 1)))
        )
        aligned_medians += _apply_low_pass(medians - aligned_medians, fps)
        return (ranges - medians[:, None]) * gains[:, None] + aligned_medians[:, None]

    def _compare_with_previous(self, seg: np.ndarray, depth: np.ndarray) -> _FrameStatistics:
        if self._previous:
            previous_seg, previous_depth = self._previous
            is_shared = (seg > 0) & (seg == previous_seg)
            if is_shared.sum() >= _MIN_SHARED_PIXEL_COUNT:
                return _compare_depths(previous_depth[is_shared], depth[is_shared])
        return _FrameStatistics(np.nan, np.median(depth[seg > 0]) if seg.any() else np.nan, 0)


def _compare_depths(previous_depths: np.ndarray, depths: np.ndarray) -> _FrameStatistics:
    previous_median, median = np.median(previous_depths), np.median(depths)
    previous_offsets, offsets = previous_depths - previous_median, depths - median
    magnitudes = np.abs(previous_offsets) + np.abs(offsets)
    inlier_mask = (magnitudes >= np.median(magnitudes)) & (previous_offsets * offsets > 0)
    log_ratios = np.log(offsets[inlier_mask] / previous_offsets[inlier_mask])
    return _FrameStatistics(previous_median, median, np.median(log_ratios) if len(log_ratios) else 0)


def _apply_low_pass(values: np.ndarray, fps: float) -> np.ndarray:
    return cv2.GaussianBlur(values[None], (0, 1), DRIFT_TIME_SCALE_S * fps, borderType=cv2.BORDER_REFLECT)[0]
