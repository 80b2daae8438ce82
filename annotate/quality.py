"""Quality metrics of a clip's annotations, which need no ground truth.

The annotations are a model's keypoints (`skeleton`), body-part segmentation (`seg`), depth and normals. The
mask is the pixels at which `seg` is not background. `found` is the fraction of frames with a detected person.
"""

from collections import deque

import cv2
import numpy as np

from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.body.keypoints import (
    BODY_EDGES,
    CONFIDENCE_COLUMN,
    MIN_CONFIDENCE,
    XY_COLUMNS,
)
from tiktok3k.errors import InputError

BODY_KEYPOINT_INDICES = sorted({index for edge in BODY_EDGES for index in edge})
MIN_DETECTION_RATE = 0.9
MIN_KEYPOINTS_IN_MASK = 0.5
_MIN_DETECTED_KEYPOINT_COUNT = 4
_STRIDE = 4
"""Images are subsampled by this factor."""
_CONSISTENCY_FRAME_INTERVAL = 8


class QualityAccumulator:
    """Accumulates the quality metrics of one clip. `map_names` lists its per-pixel annotations."""

    def __init__(self, map_names: tuple[str, ...]) -> None:
        self._has_seg = "seg" in map_names
        self._has_depth_and_normals = {"depth", "normal"} <= set(map_names)
        self._recent_masks: deque[np.ndarray] = deque(maxlen=3)
        self._values: dict[str, list[float]] = {}

    def add_frame(self, annotations: FrameAnnotations) -> None:
        """Add the next frame of the clip."""
        keypoints = annotations.skeleton[BODY_KEYPOINT_INDICES]
        keypoints = keypoints[keypoints[:, CONFIDENCE_COLUMN] >= MIN_CONFIDENCE]
        mask = np.ascontiguousarray(annotations.seg[::_STRIDE, ::_STRIDE] > 0)
        frame_index = len(self._values.get("found", ()))
        has_keypoints = len(keypoints) >= _MIN_DETECTED_KEYPOINT_COUNT
        self._add_value("found", has_keypoints and (not self._has_seg or mask.any()))
        if len(keypoints):
            self._add_value("confidence", keypoints[:, CONFIDENCE_COLUMN].mean())
        if not self._has_seg or not mask.any():
            return
        x, y = np.floor(keypoints[:, XY_COLUMNS] / _STRIDE + 0.5).astype(int).T
        in_frame = (x >= 0) & (y >= 0) & (x < mask.shape[1]) & (y < mask.shape[0])
        if in_frame.any():
            dilated_mask = cv2.dilate(mask.view(np.uint8), None)
            self._add_value("keypoints_in_mask", dilated_mask[y[in_frame], x[in_frame]].mean())
        self._recent_masks.append(mask)
        if len(self._recent_masks) == self._recent_masks.maxlen:
            first, middle, last = self._recent_masks
            # A pixel flickers if it changes for one frame only.
            flicker_count = np.count_nonzero((first == last) & (first != middle))
            self._add_value("mask_flicker", flicker_count / middle.sum())
        if self._has_depth_and_normals and frame_index % _CONSISTENCY_FRAME_INTERVAL == 0:
            self._add_value("normals_agree_with_depth", compute_depth_normal_consistency(annotations))

    def compute_metrics(self, raw_keypoints: np.ndarray, smoothed_keypoints: np.ndarray) -> dict[str, float]:
        """Return the `quality` field of the annotated clip's metadata."""
        metrics = {name: float(np.mean(values)) for name, values in self._values.items()}
        metrics["jitter_raw_px"] = compute_jitter(raw_keypoints)
        metrics["jitter_px"] = compute_jitter(smoothed_keypoints)
        return {name: round(value, 4) for name, value in metrics.items()}

    def _add_value(self, name: str, value: float | np.generic) -> None:
        self._values.setdefault(name, []).append(float(value))


def check_quality(metrics: dict[str, float]) -> None:
    """Raise `InputError` if a clip's `metrics` are below `MIN_DETECTION_RATE` or `MIN_KEYPOINTS_IN_MASK`."""
    if metrics["found"] < MIN_DETECTION_RATE:
        raise InputError(f"the dancer was found in only {metrics['found']:.0%} of the frames")
    if metrics.get("keypoints_in_mask", 1) < MIN_KEYPOINTS_IN_MASK:
        raise InputError(f"only {metrics['keypoints_in_mask']:.0%} of the keypoints lie inside the mask")


def compute_jitter(keypoints: np.ndarray) -> float:
    """Return the mean third difference over time, in pixels, of the confident body keypoints."""
    body_keypoints = keypoints[:, BODY_KEYPOINT_INDICES]
    is_confident = body_keypoints[..., CONFIDENCE_COLUMN] >= MIN_CONFIDENCE
    is_valid = is_confident[3:] & is_confident[2:-1] & is_confident[1:-2] & is_confident[:-3]
    jerks = np.linalg.norm(np.diff(body_keypoints[..., XY_COLUMNS], 3, axis=0), axis=-1)[is_valid]
    return float(jerks.mean()) if len(jerks) else 0.0


def compute_depth_normal_consistency(annotations: FrameAnnotations) -> float:
    """Return the weighted mean cosine, from -1 to 1, between the depth gradient and the normals' XY part."""
    interior = cv2.erode((annotations.seg[::_STRIDE, ::_STRIDE] > 0).astype(np.uint8), None) > 0
    # Normals are uint8, in which 127.5 encodes 0.
    normals_xy = (annotations.normal[::_STRIDE, ::_STRIDE, XY_COLUMNS] - 127.5)[interior]
    gradient_y, gradient_x = np.gradient(annotations.depth[::_STRIDE, ::_STRIDE])
    gradients = np.column_stack([gradient_x[interior], -gradient_y[interior]])  # the normals' Y points up
    projections = (gradients * normals_xy).sum(1) / (np.linalg.norm(gradients, axis=1) + 1e-12)
    return float(projections.sum() / (np.linalg.norm(normals_xy, axis=1).sum() + 1e-9))
