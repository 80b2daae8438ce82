"""Localization of the dancer (the subject) in a video or image that is not part of a dataset.

The active area is the frame without its letterbox borders, which are found from edge profiles: the row and
column statistics of a frame. The primary person is the largest confidently detected one.
"""

import math
from pathlib import Path

import cv2
import numpy as np

from tiktok3k.dataset.records import ClipRow
from tiktok3k.errors import InputError
from tiktok3k.models.download import fetch_pose_model
from tiktok3k.models.onnx_models import PERSON_DETECTOR
from tiktok3k.video.clip import VideoClip
from tiktok3k.video.geometry import Size
from tiktok3k.video.reader import open_video
from tiktok3k.video.timing import compute_clip_fps, compute_frame_count
from tiktok3k.vision.boxes import BOX_COLUMNS
from tiktok3k.vision.letterbox import EdgeProfile, detect_active_area
from tiktok3k.vision.person_detector import PersonDetector
from tiktok3k.vision.person_tracker import (
    DETECTOR_LONG_SIDE,
    TRACKER_LONG_SIDE,
    PersonTracker,
    select_primary_detection,
)
from tiktok3k.vision.pose import MIN_POSE_SCORE, PoseEstimator
from tiktok3k.vision.trajectory import compute_box_tracks, compute_torso_length, should_sample_pose

_LETTERBOX_SAMPLE_INTERVAL_S = 1.0


class SubjectLocator:
    """Loads the person detector and the pose estimator, and downloads them if necessary."""

    def __init__(self) -> None:
        self.detector = PersonDetector(PERSON_DETECTOR.fetch_file())
        self.estimator = PoseEstimator(fetch_pose_model())

    def locate_in_image(self, rgb: np.ndarray) -> np.ndarray | None:
        """Return the largest person's left, top, right and bottom in pixels, or None if none is found."""
        size = Size(rgb.shape[1], rgb.shape[0])
        for long_side in (DETECTOR_LONG_SIDE, 2 * DETECTOR_LONG_SIDE):
            resized = cv2.resize(rgb, size.scale_by(long_side / max(size)), interpolation=cv2.INTER_AREA)
            detection = select_primary_detection(0, self.detector.detect_in_image(resized))
            box = detection.to_pixel_box(size)
            if detection.primary_score and self.estimator.estimate_from_box(rgb, box).score >= MIN_POSE_SCORE:
                return box
        return None

    def locate_in_video(
        self, path: Path, max_height: int = 1024, start_s: float = 0, end_s: float = math.inf
    ) -> VideoClip:
        """Return [`start_s`, `end_s`) as one clip without letterbox. A change of resolution ends it early.

        Raises:
            InputError: The interval contains no frame or no person.
        """
        tracker = PersonTracker(self.detector.detect_in_frame, self.estimator)
        keypoints_by_time: dict[float, np.ndarray] = {}
        profiles: list[EdgeProfile] = []
        first_time_s = last_time_s = sample_time_s = None
        with open_video(path) as reader:
            for frame in reader.iter_frames(start_s):
                if frame.time_s >= end_s or (profiles and frame.size != profiles[0].size):
                    break
                first_time_s = frame.time_s if first_time_s is None else first_time_s
                last_time_s = frame.time_s
                if frame.time_s - first_time_s >= len(profiles) * _LETTERBOX_SAMPLE_INTERVAL_S:
                    profiles.append(EdgeProfile(frame.to_gray()))
                if should_sample_pose(frame.time_s, sample_time_s):
                    sample_time_s = frame.time_s
                    size = frame.size.limit_long_side(TRACKER_LONG_SIDE)
                    active_area = detect_active_area(profiles[-1:], None)
                    if pose := tracker.process_frame(frame, frame.to_rgb(size), active_area):
                        keypoints_by_time[frame.time_s] = pose.keypoints * [*np.divide(frame.size, size), 1]
        if first_time_s is None or last_time_s is None:
            raise InputError(f"{path} ends before {start_s:g} s")
        if not keypoints_by_time:
            raise InputError(f"there is no person in {path}")

        boxes = [detection.box[BOX_COLUMNS] for detection in tracker.detections if detection.primary_score]
        crop = detect_active_area(profiles, np.median(boxes, 0) * np.tile(profiles[0].size, 2))
        keypoints = np.array([list(keypoints_by_time.values())]) - [crop.x, crop.y, 0]
        times_s, sizes = np.array([list(keypoints_by_time)]), np.array([crop.size])
        [track] = compute_box_tracks(times_s, keypoints, compute_torso_length(keypoints), sizes)
        clip_end_s, fps = last_time_s + 1 / reader.fps, compute_clip_fps(reader.fps)
        row = ClipRow(
            start_s=first_time_s,
            end_s=clip_end_s,
            fps=fps,
            frames=compute_frame_count(first_time_s, clip_end_s, fps),
            crop_x=crop.x,
            crop_y=crop.y,
            width=crop.width,
            height=crop.height,
            track=track,
        )
        return VideoClip.from_clip_row(row, path, max_height)
