"""Tracking of the primary person with the pose model, and as few calls of the slow detector as possible.

The primary person is the largest confidently detected one. A secondary person is any other who is large
enough to matter. The pose model follows the primary person from frame to frame through a region of interest
(ROI).
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from tiktok3k.video.frame import Frame
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.vision.boxes import (
    BOTTOM,
    BOX_COLUMNS,
    DETECTION_COLUMN_COUNT,
    SCORE_COLUMN,
    TOP,
    compute_area,
    compute_intersection_area,
    compute_iou,
)
from tiktok3k.vision.pose import MIN_POSE_SCORE, Pose, PoseEstimator
from tiktok3k.vision.secondary_person import Vote, vote_on_detection
from tiktok3k.vision.trajectory import SECONDARY_PERSON_THRESHOLD

TRACKER_LONG_SIDE = 640
"""The recommended long side of the images that `PersonTracker` takes."""
DETECTOR_LONG_SIDE = 320
"""The long side of the detector's input. Relevant people are large, and the cost grows with the area."""
DETECTION_INTERVAL_S = 1.0
PRIMARY_PERSON_THRESHOLD = 0.7
"""The minimum detector score of the primary person."""
MIN_SECONDARY_AREA_RATIO = 0.15
"""A person with a smaller fraction of the primary person's area is a bystander, and is ignored."""

_MIN_SECONDARY_HEIGHT_RATIO = 0.35
_PRIMARY_SCORE_EXPONENT = 8
"""The primary person has the largest product of box area and this power of the score."""
_SAME_PERSON_IOU_THRESHOLD = 0.7
# The detector also reports a raised arm or a shadow as a person, but rarely with a score near 1.
_BODY_PART_OVERLAP_THRESHOLD = 0.55
_BODY_PART_SCORE_THRESHOLD = 0.98

_TIMESTAMP_TOLERANCE_S = 0.04
_LOST_TRACK_DETECTION_INTERVAL_S = 0.25
_MAX_CHECKED_SECONDARY_COUNT = 2
"""More detections than this are a group, and are not checked one by one."""
_CONTRAST_GAIN_RATIO, _CONTRAST_GAIN_OFFSET = 2, 2
"""The rise in contrast, as a factor plus 8-bit levels, that marks the end of a blank frame or a fade."""

_MAX_CACHE_AGE_S = 3.5
_SUBSAMPLE = np.s_[::4, ::4]
_PIXEL_CHANGE_THRESHOLD = 24  # 8-bit levels of any channel
_EMPTY_FRAME_CHANGE_THRESHOLD = 0.001  # fraction of the frame
_BACKGROUND_CHANGE_THRESHOLD = 0.04  # fraction of the person's area
_MASK_DILATION_KERNEL = np.ones((5, 5), np.uint8)

DetectFunction = Callable[[Frame, Crop], np.ndarray]
"""The signature of `PersonDetector.detect_in_frame`."""


class PersonDetection(NamedTuple):
    """The detector's result for one frame."""

    time_s: float
    box: np.ndarray
    """The primary person's normalized left, top, right and bottom, and score. All 0 if there is no person."""
    secondary_score: float
    """The highest score of another person who is not a bystander, or 0."""
    secondary_vote: Vote = Vote.UNDECIDED
    """This frame's evidence on whether those others include a real person, not a reflection or a poster."""

    @property
    def primary_score(self) -> float:
        """The primary person's score, or 0."""
        return self.box[SCORE_COLUMN]

    @property
    def person_count(self) -> int:
        """The number of people, capped at 2."""
        return int(self.primary_score > 0) + int(self.secondary_score >= SECONDARY_PERSON_THRESHOLD)

    def to_pixel_box(self, size: Size) -> np.ndarray:
        """Return the primary person's left, top, right and bottom in an image of `size`."""
        return self.box[BOX_COLUMNS] * np.tile(size, 2)


def select_primary_detection(time_s: float, detections: np.ndarray) -> PersonDetection:
    """Reduce the detector's [person_count, 5] output to the primary person and the best secondary score."""
    scores = detections[:, SCORE_COLUMN]
    is_confident = scores >= PRIMARY_PERSON_THRESHOLD
    if not is_confident.any():
        return PersonDetection(time_s, np.zeros(DETECTION_COLUMN_COUNT, np.float32), 0.0)
    primary = detections[np.argmax(compute_area(detections) * scores**_PRIMARY_SCORE_EXPONENT * is_confident)]
    secondary_scores = _select_secondary_detections(detections, primary)[:, SCORE_COLUMN]
    return PersonDetection(time_s, primary, float(secondary_scores.max(initial=0)))


def _select_secondary_detections(detections: np.ndarray, primary: np.ndarray) -> np.ndarray:
    """Return the rows of `detections` that are neither part of the `primary` person nor bystanders."""
    _, tops, _, bottoms, scores = detections.T
    areas = compute_area(detections)
    is_overlapping = compute_intersection_area(detections, primary) >= _BODY_PART_OVERLAP_THRESHOLD * areas
    is_body_part = is_overlapping & (scores < _BODY_PART_SCORE_THRESHOLD)
    is_other_person = ~is_body_part & (compute_iou(detections, primary) < _SAME_PERSON_IOU_THRESHOLD)
    is_large = areas >= MIN_SECONDARY_AREA_RATIO * compute_area(primary)
    is_tall = bottoms - tops >= _MIN_SECONDARY_HEIGHT_RATIO * (primary[BOTTOM] - primary[TOP])
    return detections[is_other_person & is_large & is_tall]


class _DetectionCache(NamedTuple):
    """The frame of the last detector call, if it had at most one person.

    The result stays valid for `_MAX_CACHE_AGE_S` while the pixels outside the person mask are unchanged,
    since no other person can have entered.
    """

    time_s: float
    rgb: np.ndarray
    pose: Pose | None

    def is_valid_for(self, time_s: float, rgb: np.ndarray, pose: Pose | None) -> bool:
        is_expired = time_s - self.time_s > _MAX_CACHE_AGE_S
        if is_expired or rgb.shape != self.rgb.shape or bool(pose) != bool(self.pose):
            return False
        is_changed = cv2.absdiff(rgb, self.rgb)[_SUBSAMPLE].max(-1) > _PIXEL_CHANGE_THRESHOLD
        if not (pose and self.pose):
            return bool(is_changed.mean() < _EMPTY_FRAME_CHANGE_THRESHOLD)
        person_mask = (pose.render_mask(rgb.shape) | self.pose.render_mask(rgb.shape))[_SUBSAMPLE]
        is_background = cv2.dilate(person_mask, _MASK_DILATION_KERNEL) == 0
        changed_area = np.count_nonzero(is_changed & is_background)
        return bool(changed_area < _BACKGROUND_CHANGE_THRESHOLD * np.count_nonzero(person_mask))


class PersonTracker:
    """Tracks the primary person's pose, and appends to `detections` about every `DETECTION_INTERVAL_S`."""

    def __init__(self, detect: DetectFunction, estimator: PoseEstimator) -> None:
        self.detections: list[PersonDetection] = []
        self._detect, self._estimator = detect, estimator
        self._pose: Pose | None = None
        self._cache: _DetectionCache | None = None
        self._skipped_frames: list[Frame] = []  # since the last detection
        self._detection_rgb: np.ndarray | None = None  # the frame of the last detection
        self._empty_frame_contrast = np.inf  # finite only if the last detection found no person

    def process_frame(self, frame: Frame, rgb: np.ndarray, active_area: Crop) -> Pose | None:
        """Advance by one frame, sampled at a few frames per second.

        Args:
            frame: The decoded frame.
            rgb: The whole frame as uint8 RGB, at any constant size.
            active_area: The frame without its letterbox, in the pixels of `frame`.

        Returns:
            The primary person's pose in the pixels of `rgb`, or None if no person is tracked.
        """
        pose = self._estimator.estimate_from_roi(rgb, self._pose.next_roi) if self._pose else None
        is_track_lost = pose is not None and pose.score < MIN_POSE_SCORE
        elapsed_s = frame.time_s - self.detections[-1].time_s if self.detections else np.inf
        interval_s = DETECTION_INTERVAL_S - _TIMESTAMP_TOLERANCE_S
        is_detection_due = elapsed_s > (_LOST_TRACK_DETECTION_INTERVAL_S if is_track_lost else interval_s)
        if is_detection_due or self._has_gained_contrast(rgb):
            if not is_track_lost and self._cache and self._cache.is_valid_for(frame.time_s, rgb, pose):
                self.detections.append(self.detections[-1]._replace(time_s=frame.time_s))
            else:
                pose = self._refresh_track(frame, rgb, active_area, None if is_track_lost else pose)
            self._skipped_frames, self._detection_rgb = [], rgb
        else:
            if is_track_lost and pose:
                pose = self._estimator.estimate_from_roi(rgb, pose.next_roi)
            elif not pose and self.detections[-1].primary_score:
                box = self.detections[-1].to_pixel_box(Size(rgb.shape[1], rgb.shape[0]))
                pose = self._estimator.estimate_in_any_orientation(rgb, box)
            self._skipped_frames.append(frame)
        self._pose = pose if pose and pose.score >= MIN_POSE_SCORE else None
        return self._pose

    def _has_gained_contrast(self, rgb: np.ndarray) -> bool:
        """Return whether a blank frame or a fade has ended since the last detection."""
        threshold = _CONTRAST_GAIN_RATIO * self._empty_frame_contrast + _CONTRAST_GAIN_OFFSET
        return threshold < np.inf and _compute_contrast(rgb) > threshold

    def _refresh_track(
        self, frame: Frame, rgb: np.ndarray, active_area: Crop, pose: Pose | None
    ) -> Pose | None:
        """Run the detector, and return `pose` or, if it does not match the detected box, a new estimate."""
        detection = self._run_detector(frame, rgb, active_area)
        has_person = detection.primary_score > 0
        box = detection.to_pixel_box(Size(rgb.shape[1], rgb.shape[0]))
        if has_person and not (pose and pose.matches_box(box, rgb.shape)):
            pose = self._estimator.estimate_in_any_orientation(rgb, box)
        if pose:
            is_confident = (
                detection.primary_score >= SECONDARY_PERSON_THRESHOLD and pose.score >= MIN_POSE_SCORE
            )
        else:
            is_confident = not has_person
        is_cacheable = is_confident and not detection.secondary_score
        self._cache = _DetectionCache(frame.time_s, rgb, pose) if is_cacheable else None
        self._empty_frame_contrast = np.inf if has_person else _compute_contrast(rgb)
        return pose

    def _run_detector(self, frame: Frame, rgb: np.ndarray, active_area: Crop) -> PersonDetection:
        """Append the detection of `frame`. If the person count changed, bisect for the time of that."""
        detections = self._detect(frame, active_area)
        detection = select_primary_detection(frame.time_s, detections)
        if detection.secondary_score >= SECONDARY_PERSON_THRESHOLD:
            detection = detection._replace(secondary_vote=self._vote_on_secondary(detections, detection, rgb))
        new_detections = [detection]
        if self.detections and detection.person_count != (old_count := self.detections[-1].person_count):
            frames = [skipped for skipped in self._skipped_frames if skipped.size == frame.size]
            while frames:
                middle = len(frames) // 2
                probe = select_primary_detection(
                    frames[middle].time_s, self._detect(frames[middle], active_area)
                )
                frames = frames[middle + 1 :] if probe.person_count == old_count else frames[:middle]
                new_detections.append(probe)
        self.detections += sorted(new_detections, key=lambda item: item.time_s)
        return detection

    def _vote_on_secondary(self, detections: np.ndarray, primary: PersonDetection, rgb: np.ndarray) -> Vote:
        others = _select_secondary_detections(detections, primary.box)
        others = others[others[:, SCORE_COLUMN] >= SECONDARY_PERSON_THRESHOLD]
        if len(others) > _MAX_CHECKED_SECONDARY_COUNT:
            return Vote.PERSON
        size = Size(rgb.shape[1], rgb.shape[0])
        return max(
            vote_on_detection(other, primary.to_pixel_box(size), rgb, self._detection_rgb, self._estimator)
            for other in others * [*size, *size, 1]
        )


def _compute_contrast(rgb: np.ndarray) -> float:
    """Return the largest standard deviation of any channel."""
    return float(rgb[_SUBSAMPLE].std((0, 1)).max())
