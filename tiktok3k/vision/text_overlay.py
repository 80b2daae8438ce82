"""Detection of text overlays and watermarks, as edges that are static while the dancer moves behind them."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from tiktok3k.body.keypoints import XY_COLUMNS
from tiktok3k.vision.pose import Pose

WINDOW_SAMPLE_COUNT = 6
"""The number of sampled frames in a window, which spans about two seconds."""

_SOBEL_THRESHOLD = 48  # the response to a step edge of 12 gray levels
_TOP_HAT_THRESHOLD = 40
"""In gray levels of the top-hat transform, which is how much brighter a thin stroke is than its surroundings.
"""
_MIN_OVERLAP_FRAME_COUNT = 2
"""An edge is on the dancer if it is inside the eroded person mask in this many frames of a window."""
_KEYPOINT_MOTION_THRESHOLD_PX = 12

# Kernels of morphological operations, (height, width) in pixels.
_MASK_EROSION_KERNEL = np.ones((7, 7), np.uint8)
_TOP_HAT_KERNEL = np.ones((5, 5), np.uint8)
_STROKE_MERGE_KERNEL = np.ones((7, 15), np.uint8)
_MIN_WORD_KERNEL = np.ones((7, 21), np.uint8)
_BOX_PADDING_KERNEL = np.ones((5, 15), np.uint8)


class TextCoverage(NamedTuple):
    """The area that text covers in one window."""

    frame_fraction: float
    """The fraction of the frame under static text, whether an overlay or a sign in the scene."""
    dancer_fraction: float
    """The fraction of the person mask under text overlays."""


class TextOverlayDetector:
    """Measures text coverage in consecutive windows of `WINDOW_SAMPLE_COUNT` frames of one size."""

    def __init__(self) -> None:
        self._samples: list[tuple[np.ndarray, Pose]] = []

    def process_frame(self, gray: np.ndarray, pose: Pose) -> TextCoverage | None:
        """Add a uint8 [height, width] frame, and return the coverage if it completes a window."""
        self._samples.append((gray, pose))
        if len(self._samples) < WINDOW_SAMPLE_COUNT:
            return None
        gray_frames, poses = zip(*self._samples, strict=True)
        self._samples = []
        static_edges = _find_static_edges(gray_frames)
        person_masks = [pose.render_mask(static_edges.shape) for pose in poses]
        overlap_counts = sum(cv2.erode(mask, _MASK_EROSION_KERNEL) for mask in person_masks)
        overlay_edges = static_edges & (overlap_counts >= _MIN_OVERLAP_FRAME_COUNT)
        # A stationary body part, such as a planted foot, also has static edges.
        rows, columns = np.nonzero(overlay_edges)
        overlay_edges[rows, columns] = _is_nearest_keypoint_moving(np.column_stack([columns, rows]), poses)
        overlay_mask = _merge_strokes(overlay_edges)
        text_mask = _find_text_mask(gray_frames, static_edges) | overlay_mask
        covered_area = sum(np.count_nonzero(overlay_mask & mask) for mask in person_masks)
        person_area = sum(map(np.count_nonzero, person_masks))
        return TextCoverage(float(text_mask.mean()), covered_area / max(person_area, 1))


def find_static_overlays(gray_frames: Sequence[np.ndarray]) -> list[list[float]]:
    """Return the normalized left, top, right and bottom of each text region that is in all `gray_frames`."""
    text_mask = cv2.dilate(_find_text_mask(gray_frames, _find_static_edges(gray_frames)), _BOX_PADDING_KERNEL)
    _, _, statistics, _ = cv2.connectedComponentsWithStats(text_mask)
    components = statistics[1:]  # component 0 is the background
    top_left = components[:, [cv2.CC_STAT_LEFT, cv2.CC_STAT_TOP]]
    sizes = components[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]]
    boxes = np.column_stack([top_left, top_left + sizes])
    return (boxes / np.tile(text_mask.shape[::-1], 2)).round(3).tolist()


def _find_text_mask(gray_frames: Sequence[np.ndarray], static_edges: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the words that `static_edges` form along thin, bright strokes."""
    top_hat = cv2.morphologyEx(np.minimum.reduce(gray_frames), cv2.MORPH_TOPHAT, _TOP_HAT_KERNEL)
    is_near_stroke = cv2.dilate((top_hat > _TOP_HAT_THRESHOLD).view(np.uint8), None) > 0
    return _merge_strokes(static_edges & is_near_stroke)


def _find_static_edges(gray_frames: Sequence[np.ndarray]) -> np.ndarray:
    """Return a bool mask of the pixels whose x or y gradient is strong and has one sign in all frames."""
    is_static_edge = np.zeros(gray_frames[0].shape, bool)
    for gradients in zip(*(cv2.spatialGradient(gray) for gray in gray_frames), strict=True):
        is_static_edge |= np.minimum.reduce(gradients) > _SOBEL_THRESHOLD
        is_static_edge |= np.maximum.reduce(gradients) < -_SOBEL_THRESHOLD
    return is_static_edge


def _is_nearest_keypoint_moving(pixels: np.ndarray, poses: Sequence[Pose]) -> np.ndarray:
    """Return bool [pixel_count] for `pixels` [pixel_count, 2] of x and y."""
    positions = np.array([pose.keypoints[:, XY_COLUMNS] for pose in poses])
    displacements = np.linalg.norm(np.ptp(positions, axis=0), axis=-1)
    nearest_indices = np.linalg.norm(pixels[:, None] - positions.mean(0), axis=-1).argmin(1)
    return displacements[nearest_indices] > _KEYPOINT_MOTION_THRESHOLD_PX


def _merge_strokes(stroke_mask: np.ndarray) -> np.ndarray:
    """Merge strokes into regions, and remove those lower or narrower than a word, such as a seam."""
    regions = cv2.morphologyEx(stroke_mask.view(np.uint8), cv2.MORPH_CLOSE, _STROKE_MERGE_KERNEL)
    return cv2.morphologyEx(regions, cv2.MORPH_OPEN, _MIN_WORD_KERNEL)
