"""3D pose and person mask estimation on the CPU with Google's BlazePose.

A landmark is BlazePose's term for a keypoint. The model sees a region of interest (ROI) around one person.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tiktok3k.body.keypoints import X_COLUMN, XY_COLUMNS, Y_COLUMN, compute_keypoint_box
from tiktok3k.diagnostics.logs import redirect_native_stderr
from tiktok3k.vision.boxes import (
    BOTTOM,
    LEFT,
    RIGHT,
    TOP,
    compute_area,
    compute_center,
    compute_intersection_area,
)
from tiktok3k.vision.landmarks import LANDMARKS, TORSO_INDICES

logger = logging.getLogger(__name__)

INPUT_SIDE = 256
MIN_POSE_SCORE = 0.5
"""The minimum `Pose.score` at which the region of interest contains a person."""

_ROI_SCALE = 2.5
"""The side of the region of interest over the distance from its center to `PoseRoi.scale_point`."""
_ROI_REFINEMENT_COUNT = 2
_UP_DIRECTIONS = ((0, -1), (0, 1), (-1, 0), (1, 0))
"""From the hips to the head, as x and y: standing, upside down, and lying to either side."""
_TORSO_GRID = np.linspace(0.25, 0.75, 5)
"""The positions at which the color is sampled, as fractions of the torso's width and height."""
_BACKGROUND_LOGIT = -10
_HEATMAP_RADIUS = 3
_MIN_HEATMAP_CONFIDENCE = 0.5
# Each output landmark is x, y, z, visibility logit and presence logit.
_LANDMARK_COLUMN_COUNT = 5
_CONFIDENCE_LOGIT_COLUMNS = slice(3, 5)


@dataclass(frozen=True)
class PoseRoi:
    """The model's square region of interest, rotated so that the person is upright."""

    center: np.ndarray
    """The x and y of the hips, in image pixels."""
    scale_point: np.ndarray
    """The x and y of a point above the head, which sets scale and rotation."""

    @classmethod
    def from_box(cls, box: np.ndarray, up_direction: tuple[int, int] = (0, -1)) -> "PoseRoi":
        """Return the region around the pixel `box`, rotated so that the unit vector `up_direction` is up."""
        center = compute_center(box)
        return cls(
            center,
            center + np.multiply(up_direction, max(box[RIGHT] - box[LEFT], box[BOTTOM] - box[TOP]) / 2),
        )

    def compute_crop_to_image(self) -> np.ndarray:
        """Return the [2, 3] affine transform from the model's input pixels to image pixels."""
        down_x, down_y = (self.center - self.scale_point) * _ROI_SCALE / INPUT_SIDE
        linear = np.array([[down_y, down_x], [-down_x, down_y]])
        return np.column_stack([linear, self.center - linear @ np.full(2, (INPUT_SIDE - 1) / 2)])


@dataclass(frozen=True)
class Pose:
    """BlazePose's output for one person, in the order of `LANDMARKS`."""

    score: float
    """The probability that the region of interest contains a person."""
    keypoints: np.ndarray
    """float32 [33, 3]: x and y in image pixels, and confidence."""
    world_landmarks: np.ndarray
    """[33, 3] in meters from the hips: x right, y down, z away from the camera."""
    mask_logits: np.ndarray
    """[256, 256], over the region of interest."""
    crop_to_image: np.ndarray
    """The [2, 3] affine transform from the pixels of `mask_logits` to image pixels."""
    next_roi: PoseRoi
    """The region of interest that the model predicts, for use on the next frame."""

    def render_mask(self, image_shape: tuple[int, ...]) -> np.ndarray:
        """Return a uint8 [height, width] mask that is 1 on the person."""
        height, width = image_shape[:2]
        logits = cv2.warpAffine(
            self.mask_logits, self.crop_to_image, (width, height), borderValue=_BACKGROUND_LOGIT
        )
        return (logits > 0).view(np.uint8)

    def sample_torso_color(self, rgb: np.ndarray) -> np.ndarray:
        """Return the median RGB on a bilinear grid between the shoulders and the hips."""
        u, v = np.meshgrid(_TORSO_GRID, _TORSO_GRID)
        weights = np.stack([u * v, (1 - u) * v, u * (1 - v), (1 - u) * (1 - v)], -1)
        points = weights @ self.keypoints[TORSO_INDICES, XY_COLUMNS]
        x, y = points.clip(0, [rgb.shape[1] - 1, rgb.shape[0] - 1]).astype(int).T
        return np.median(rgb[y, x], axis=(0, 1))

    def matches_box(
        self,
        box: np.ndarray,
        image_shape: tuple[int, ...],
        *,
        min_inside_fraction: float = 0.7,
        min_fill_fraction: float = 0.15,
    ) -> bool:
        """Return whether this pose is of the whole person in `box`, and not of a body part or another person.

        The intersection of `box` and the keypoints' bounding box must exceed `min_inside_fraction` of the
        keypoints' box and `min_fill_fraction` of `box`.
        """
        keypoint_box = compute_keypoint_box(self.keypoints)
        if keypoint_box is None:
            return False
        height, width = image_shape[:2]
        keypoint_box = keypoint_box.clip(0, np.tile((width, height), 2))
        area_threshold = max(
            min_inside_fraction * compute_area(keypoint_box), min_fill_fraction * compute_area(box)
        )
        return bool(compute_intersection_area(box, keypoint_box) > area_threshold)


class PoseEstimator:
    """BlazePose's landmark model on one thread. Images are uint8 [height, width, 3]."""

    def __init__(self, model_path: Path) -> None:
        with redirect_native_stderr(logger):  # LiteRT announces its XNNPACK backend, whatever the log level
            self._interpreter = Interpreter(str(model_path), num_threads=1)
            self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [output["index"] for output in self._interpreter.get_output_details()]

    def estimate_from_box(self, rgb: np.ndarray, box: np.ndarray) -> Pose:
        """Return the pose in a pixel `box`, refined iteratively as a box locates the hips only roughly."""
        return self._refine_pose(rgb, self.estimate_from_roi(rgb, PoseRoi.from_box(box)))

    def estimate_in_any_orientation(self, rgb: np.ndarray, box: np.ndarray) -> Pose:
        """Like `estimate_from_box`, but also find a person who is upside down or lying."""
        for up_direction in _UP_DIRECTIONS:
            pose = self.estimate_from_roi(rgb, PoseRoi.from_box(box, up_direction))
            if up_direction == _UP_DIRECTIONS[0] or pose.score >= MIN_POSE_SCORE:
                pose = self._refine_pose(rgb, pose)
            if pose.score >= MIN_POSE_SCORE:
                break
        return pose

    def _refine_pose(self, rgb: np.ndarray, pose: Pose) -> Pose:
        for _ in range(_ROI_REFINEMENT_COUNT):
            pose = self.estimate_from_roi(rgb, pose.next_roi)
        return pose

    def estimate_from_roi(self, rgb: np.ndarray, roi: PoseRoi) -> Pose:
        """Return the pose in `roi`, from one forward pass."""
        crop_to_image = roi.compute_crop_to_image()
        batch = _crop_roi(rgb, crop_to_image)[None].astype(np.float32) / 255
        self._interpreter.set_tensor(self._input_index, batch)
        self._interpreter.invoke()
        landmarks, score, mask_logits, heatmaps, world_landmarks = (
            self._interpreter.get_tensor(index)[0] for index in self._output_indices
        )
        landmarks, world_landmarks = (
            landmarks.reshape(-1, _LANDMARK_COLUMN_COUNT),
            world_landmarks.reshape(-1, 3),
        )
        linear, translation = crop_to_image[:, :2], crop_to_image[:, 2]
        xy = (_refine_with_heatmaps(landmarks[:, XY_COLUMNS], heatmaps) - 0.5) @ linear.T + translation
        world_landmarks[:, XY_COLUMNS] = (
            world_landmarks[:, XY_COLUMNS] @ linear.T / max(np.hypot(*linear[0]), 1e-9)
        )
        confidence = _apply_sigmoid(landmarks[:, _CONFIDENCE_LOGIT_COLUMNS].min(1))
        landmark_count = len(LANDMARKS)  # two auxiliary landmarks follow, which define the next region
        return Pose(
            score=score.item(),
            keypoints=np.column_stack([xy, confidence])[:landmark_count].astype(np.float32),
            world_landmarks=world_landmarks[:landmark_count],
            mask_logits=mask_logits[..., 0],
            crop_to_image=crop_to_image,
            next_roi=PoseRoi(*xy[landmark_count : landmark_count + 2]),
        )


def _crop_roi(rgb: np.ndarray, crop_to_image: np.ndarray) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        rgb, crop_to_image, (INPUT_SIDE, INPUT_SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )


def _refine_with_heatmaps(xy: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """Move each of `xy` [point_count, 2] to the local centroid of its heatmap, if that is confident.

    `heatmaps` holds logits as [side, side, point_count].
    """
    side = len(heatmaps)
    offsets = np.arange(-_HEATMAP_RADIUS, _HEATMAP_RADIUS + 1)
    indices = np.floor(xy * side / INPUT_SIDE).astype(int)[..., None] + offsets  # [point_count, 2, 7]
    is_valid = (indices >= 0) & (indices < side)
    columns, rows = indices.clip(0, side - 1).transpose(1, 0, 2)
    weights = _apply_sigmoid(heatmaps[rows[:, :, None], columns[:, None], np.arange(len(xy))[:, None, None]])
    weights *= is_valid[:, Y_COLUMN, :, None] & is_valid[:, X_COLUMN, None]  # [point_count, 7, 7]
    moments = np.stack([(weights.sum(1) * columns).sum(1), (weights.sum(2) * rows).sum(1)], -1)
    centroids = moments / (weights.sum((1, 2))[:, None] + 1e-9) * INPUT_SIDE / side
    return np.where(weights.max((1, 2))[:, None] >= _MIN_HEATMAP_CONFIDENCE, centroids, xy)


def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)
