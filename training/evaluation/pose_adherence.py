"""Measures how closely the person in a generated video follows the driving poses, which conditioned it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from annotate.temporal.keypoint_smoothing import smooth_keypoints
from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    INDEX,
    MIN_CONFIDENCE,
    compute_keypoint_box,
)
from tiktok3k.video.frame import YuvImage
from training.match.align import METRIC_NAMES, align_sequences

if TYPE_CHECKING:
    from annotate.annotators.lite import LiteAnnotator

_SHOULDER_INDICES = [INDEX["left_shoulder"], INDEX["right_shoulder"]]


def compute_pose_adherence(
    annotator: "LiteAnnotator", driving_keypoints: np.ndarray, frames: Iterable[np.ndarray], fps: float
) -> dict[str, float]:
    """Return the similarity of joint positions (`joint`) and bone directions (`limb`) at equal times.

    `driving_keypoints` is [frames, 308 keypoints, 3] of x, y and confidence, in pixels of the RGB `frames`.
    `annotator` is the CPU model that estimates the keypoints of `frames`. A frame without a person scores 0.
    """
    box = compute_keypoint_box(driving_keypoints)
    if box is None:
        return dict.fromkeys(METRIC_NAMES, 0)
    results = annotator(map(YuvImage.from_rgb, frames), np.tile(box, (len(driving_keypoints), 1)))
    keypoints = smooth_keypoints(np.array([annotations.skeleton for _, annotations in results]), fps)
    detection_rate = (keypoints[:, _SHOULDER_INDICES, CONFIDENCE_COLUMN] >= MIN_CONFIDENCE).any(1).mean()
    if (
        not detection_rate
        or not (driving_keypoints[:, _SHOULDER_INDICES, CONFIDENCE_COLUMN] >= MIN_CONFIDENCE).any()
    ):
        return dict.fromkeys(METRIC_NAMES, 0)
    alignment = align_sequences(driving_keypoints, keypoints, fps, mirror=False)
    # The `raw` score pairs frames at equal times.
    return {name: detection_rate * scores["raw"] for name, scores in alignment.scores.items()}
