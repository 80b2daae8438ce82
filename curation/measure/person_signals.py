"""Samples the pose, torso color, image quality and text overlays of the primary person.

The primary person is the largest confidently detected one. An edge profile holds the row and column
statistics of a frame, from which letterbox borders are detected. The active area is the frame without them.
`secondary_score` is another person's detection score, and `secondary_vote` is whether that person is real,
not a reflection or a poster.
"""

from typing import NamedTuple

import cv2
import numpy as np

from curation.measure.columns import QualityColumn, TextColumn
from curation.measure.content import ContentSampler
from tiktok3k.body.keypoints import compute_keypoint_box
from tiktok3k.video.frame import Frame
from tiktok3k.video.geometry import Crop
from tiktok3k.vision.background_motion import BackgroundMotionMeter
from tiktok3k.vision.landmarks import LANDMARKS
from tiktok3k.vision.letterbox import EdgeProfile, detect_active_area
from tiktok3k.vision.person_tracker import TRACKER_LONG_SIDE, PersonTracker
from tiktok3k.vision.text_overlay import WINDOW_SAMPLE_COUNT, TextOverlayDetector
from tiktok3k.vision.trajectory import POSE_HZ, should_sample_pose

_FULL_RESOLUTION_INTERVAL_S = 0.96
"""Between the frames on which the letterbox and the image quality are measured."""
_MAX_NORMALIZED_COORDINATE = 9
"""In frame sizes. It bounds keypoints that are predicted far outside the frame."""
_MIN_BOX_SIDE = 8
_SHARPNESS_LONG_SIDE = 512
_MIN_RESIZED_SIDE = 4
_AREA_INTERPOLATION_SCALE = 0.5
"""Below this scale factor, resizing uses area interpolation."""
_GRADIENT_KERNEL_SIZES = (2, 9)
"""The first measures the slope of an edge, and the second its contrast."""
_EDGE_PERCENTILE = 99
_CONTRAST_OFFSET = 8
"""In gray levels. It keeps the sharpness of a flat image near 0."""


class PersonSignals(NamedTuple):
    """The primary person's arrays in `SourceMeasurements`, the stored analysis of one video."""

    detections: np.ndarray
    pose_times: np.ndarray
    keypoints: np.ndarray
    torso_colors: np.ndarray
    quality: np.ndarray
    text_coverage: np.ndarray
    background_motion: np.ndarray


class PersonSignalExtractor:
    """Accumulates `PersonSignals` `POSE_HZ` times a second, and the edge profiles for letterbox detection."""

    def __init__(self, tracker: PersonTracker) -> None:
        self.edge_profiles: list[tuple[float, EdgeProfile]] = []
        """Each with its time in seconds."""
        self.content_sampler = ContentSampler()
        """Collects crops of the person for image embeddings."""
        self._tracker = tracker
        self._background_meter = BackgroundMotionMeter()
        self._text_detector = TextOverlayDetector()
        self._active_area = Crop(0, 0, 0, 0)
        self._times_s: list[float] = []
        self._keypoints: list[np.ndarray] = []
        self._torso_colors: list[np.ndarray] = []
        self._quality: list[tuple[float, float, float]] = []
        self._text_coverage: list[tuple[float, float, float]] = []

    def process_frame(self, frame: Frame) -> None:
        """Call it for every frame. It skips those between samples."""
        if not should_sample_pose(frame.time_s, self._times_s[-1] if self._times_s else None):
            return
        size = frame.size.limit_long_side(TRACKER_LONG_SIDE)
        rgb = frame.to_rgb(size)
        is_resized = not self.edge_profiles or self.edge_profiles[-1][1].size != frame.size
        if is_resized:
            self._text_detector = TextOverlayDetector()
        gray = None
        if is_resized or frame.time_s - self.edge_profiles[-1][0] > _FULL_RESOLUTION_INTERVAL_S:
            gray = frame.to_gray()
            self.edge_profiles.append((frame.time_s, profile := EdgeProfile(gray)))
            self._active_area = detect_active_area([profile], None)
        pose = self._tracker.process_frame(frame, rgb, self._active_area)
        keypoints = np.zeros((len(LANDMARKS), 3), np.float16)
        if pose:
            limit = _MAX_NORMALIZED_COORDINATE
            keypoints[:] = (pose.keypoints / [*size, 1]).clip(-limit, limit)
        self._times_s.append(frame.time_s)
        self._keypoints.append(keypoints)
        self._torso_colors.append(pose.sample_torso_color(rgb) if pose else np.zeros(3))
        self._background_meter.process_frame(frame.time_s, rgb, pose)
        if pose and len(self._times_s) % 2:  # every second sample
            coverage = self._text_detector.process_frame(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), pose)
            if coverage:
                self._text_coverage.append((frame.time_s - (WINDOW_SAMPLE_COUNT - 1) / POSE_HZ, *coverage))
        if (box := compute_keypoint_box(keypoints.astype(np.float32))) is not None:
            box = box.clip(0, 1) * [*frame.size, *frame.size]
            self.content_sampler.process_frame(frame, rgb, box, self._active_area)
            if gray is not None and (quality := _compute_quality(gray, box)):
                self._quality.append((frame.time_s, *quality))

    def finalize_signals(self) -> PersonSignals:
        """Return the samples of all frames so far."""
        detections = self._tracker.detections
        return PersonSignals(
            detections=np.array(
                [[item.time_s, *item.box, item.secondary_score, item.secondary_vote] for item in detections]
            ),
            pose_times=np.array(self._times_s),
            keypoints=np.array(self._keypoints),
            torso_colors=np.array(self._torso_colors, np.uint8),
            quality=np.array(self._quality, np.float32).reshape(-1, QualityColumn.COUNT),
            text_coverage=np.array(self._text_coverage, np.float32).reshape(-1, TextColumn.COUNT),
            background_motion=np.array(self._background_meter.samples, np.float32).reshape(-1, 2),
        )


def _compute_quality(gray: np.ndarray, box: np.ndarray) -> tuple[float, float] | None:
    """Return the sharpness and the brightness in `box`, or None if it is too small.

    Sharpness is the slope of the strongest edges over their contrast, with every box scaled to one size.
    """
    left, top, right, bottom = box.astype(int)
    crop = gray[top:bottom, left:right]
    if min(crop.shape) < _MIN_BOX_SIDE:
        return None
    scale = _SHARPNESS_LONG_SIDE / max(crop.shape)
    interpolation = cv2.INTER_AREA if scale < _AREA_INTERPOLATION_SCALE else cv2.INTER_LINEAR
    size = [max(_MIN_RESIZED_SIDE, round(side * scale)) for side in crop.shape[::-1]]
    crop = cv2.resize(crop, size, interpolation=interpolation)
    gradients = (
        cv2.morphologyEx(crop, cv2.MORPH_GRADIENT, np.ones((side, side), np.uint8))
        for side in _GRADIENT_KERNEL_SIZES
    )
    slope, contrast = (np.percentile(gradient[::2, ::2], _EDGE_PERCENTILE) for gradient in gradients)
    return float(slope / (contrast + _CONTRAST_OFFSET)), float(crop.mean() / 255)
