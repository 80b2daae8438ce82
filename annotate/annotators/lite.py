"""The `lite` annotation model, which needs no GPU: keypoints and a person mask from Google's BlazePose.

It also renders approximate maps of body-part ids (`seg`), depth and normals from a body made of capsules,
which are cylinders with hemispherical ends. A landmark is one of BlazePose's 33 keypoints, and `skeleton`
holds the x, y and confidence of all keypoints.
"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from tiktok3k.body import keypoints, parts
from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.body.capsule_model import build_body_capsules
from tiktok3k.body.capsules import render_capsules
from tiktok3k.body.keypoints import XY_COLUMNS
from tiktok3k.diagnostics.timing import time_section
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.geometry import Size
from tiktok3k.vision.landmarks import LANDMARKS, get_left_right_indices
from tiktok3k.vision.pose import MIN_POSE_SCORE, Pose, PoseEstimator

_KEYPOINT_INDICES = [keypoints.INDEX[name] for name in LANDMARKS]
_SCALE_LANDMARK_INDICES = [
    index for name in ("shoulder", "elbow", "hip", "knee") for index in get_left_right_indices(name)
]
_Z_COLUMN = 2  # of `Pose.world_landmarks`
_HIP_DEPTH_M = 3.0
"""The assumed distance from the camera to the hips."""
_MAX_RENDER_SIDE = 288
"""The capsule model has no fine detail, so it is rendered at most this large and then upscaled."""
_CAPSULE_MARGIN_M = 0.12
"""Pixels up to this far outside a capsule, such as those of loose clothing, take its values."""
_MASK_DILATION_KERNEL = np.ones((9, 9), np.uint8)
_DEPTH_EMA_DECAY = 0.6
_MIN_INSIDE_FRACTION, _MIN_FILL_FRACTION = 0.6, 0.05
"""The minimum intersection of the pose's and the dancer's boxes, as a fraction of each box in that order."""


class _DepthAndScale(NamedTuple):
    depths_m: np.ndarray
    """The depth of each landmark relative to the hips."""
    pixels_per_meter: np.floating


class LiteAnnotator:
    """Annotates frames on a CPU.

    Args:
        model: The path of the BlazePose model.
        maps: The names of the requested maps. Segmentation, depth and normals are rendered if it has `seg`.
    """

    def __init__(self, model: Path, maps: Collection[str]) -> None:
        self._estimator, self._map_names = PoseEstimator(model), maps

    def __call__(
        self, frames: Iterable[YuvImage], boxes: np.ndarray
    ) -> Iterator[tuple[YuvImage, FrameAnnotations]]:
        """Yield each frame of one clip with its annotations. `boxes` [frames, 4] loosely bound the dancer."""
        pose, depth_and_scale = None, None
        for frame, box in zip(frames, boxes, strict=False):
            with time_section("inference"):
                pose = self._estimate_pose(frame.rgb, box, pose)
            skeleton = np.zeros((len(keypoints.NAMES), 3), np.float32)
            annotations = FrameAnnotations.create_empty(skeleton, frame.rgb.shape[:2])
            if pose:
                skeleton[_KEYPOINT_INDICES] = pose.keypoints
                depth_and_scale = _estimate_depth_and_scale(pose, depth_and_scale)
                if "seg" in self._map_names:
                    with time_section("postprocess"):
                        _render_parts_depth_and_normals(annotations, pose, depth_and_scale)
            yield frame, annotations

    def _estimate_pose(self, rgb: np.ndarray, box: np.ndarray, previous_pose: Pose | None) -> Pose | None:
        """Track from `previous_pose`, and fall back to `box` when tracking fails."""
        if previous_pose:
            pose = self._estimator.estimate_from_roi(rgb, previous_pose.next_roi)
            if pose.score >= MIN_POSE_SCORE and pose.matches_box(
                box, rgb.shape, min_inside_fraction=_MIN_INSIDE_FRACTION, min_fill_fraction=_MIN_FILL_FRACTION
            ):
                return pose
        pose = self._estimator.estimate_in_any_orientation(rgb, box)
        return pose if pose.score >= MIN_POSE_SCORE else None


def _estimate_depth_and_scale(pose: Pose, previous: _DepthAndScale | None) -> _DepthAndScale:
    """Update an exponential moving average, because depth is BlazePose's noisiest output."""
    extent_px, extent_m = (
        np.linalg.norm(xy - xy.mean(0))
        for xy in (
            pose.keypoints[_SCALE_LANDMARK_INDICES, XY_COLUMNS],
            pose.world_landmarks[_SCALE_LANDMARK_INDICES, XY_COLUMNS],
        )
    )
    values = np.append(pose.world_landmarks[:, _Z_COLUMN], max(extent_px / (extent_m + 1e-6), 1))
    if previous is not None:
        values = _DEPTH_EMA_DECAY * np.append(*previous) + (1 - _DEPTH_EMA_DECAY) * values
    return _DepthAndScale(values[:-1], values[-1])


def _render_parts_depth_and_normals(
    annotations: FrameAnnotations, pose: Pose, depth_and_scale: _DepthAndScale
) -> None:
    """Write part ids, depth and normals into `annotations`, in place."""
    mask = pose.render_mask(annotations.seg.shape)
    x, y, width, height = cv2.boundingRect(cv2.dilate(mask, _MASK_DILATION_KERNEL))
    if not width:
        return
    region, size = np.s_[y : y + height, x : x + width], Size(width, height)
    render_size = Size(*(max(1, round(side * min(1, _MAX_RENDER_SIDE / max(size)))) for side in size))
    scale = np.divide(render_size, size)
    pixels_per_meter = depth_and_scale.pixels_per_meter * scale.max()
    positions = (pose.keypoints[:, XY_COLUMNS] - [x, y] + 0.5) * scale - 0.5
    joints = np.column_stack([positions, depth_and_scale.depths_m * pixels_per_meter])
    capsules = build_body_capsules(dict(zip(LANDMARKS, joints, strict=True)), pixels_per_meter)
    buffers = render_capsules(capsules, render_size, margin=_CAPSULE_MARGIN_M * pixels_per_meter)
    if (is_empty := buffers.capsule_ids == 0).all():
        return
    # Mask pixels outside all capsules, as on a wide skirt, copy the nearest rendered pixel.
    if (is_empty & (cv2.resize(mask[region], render_size, interpolation=cv2.INTER_AREA) > 0)).any():
        _, nearest_labels = cv2.distanceTransformWithLabels(
            is_empty.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
        )
        for buffer in (buffers.capsule_ids, buffers.depth, buffers.normal):
            buffer[is_empty] = buffer[~is_empty][nearest_labels[is_empty] - 1]
    part_ids = np.array([0, *(parts.INDEX[capsule.part] for capsule in capsules)], np.uint8)
    seg = cv2.resize(part_ids[buffers.capsule_ids], size, interpolation=cv2.INTER_NEAREST_EXACT)
    depth_m = buffers.depth / np.float32(pixels_per_meter) + np.float32(_HIP_DEPTH_M)
    annotations.seg[region] = seg * mask[region]
    annotations.depth[region] = cv2.resize(depth_m, size)
    annotations.normal[region] = cv2.resize(
        cv2.convertScaleAbs(buffers.normal, alpha=127.5, beta=127.5), size
    )
