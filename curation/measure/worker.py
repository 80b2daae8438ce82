"""Computes `SourceMeasurements`, the per-frame analysis of one source (input video), in one decoding pass.

A shot is the frames between two cuts or fades. Its active area is the frame without letterbox borders, found
from edge profiles (row and column statistics). A fingerprint is a tiny grayscale copy of the video, for
finding duplicates. `heartbeat` tells the scheduler that the worker is not hung.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from curation.limits import FILE_TOO_LARGE, MAX_FILE_BYTES, MAX_SECONDS
from curation.measure.columns import TIME_COLUMN, DetectionColumn, ShotColumn
from curation.measure.content import EmbedFunction
from curation.measure.fingerprint import compute_fingerprint
from curation.measure.measurements import MeasureTask, SourceMeasurements
from curation.measure.models import ModelPaths
from curation.measure.person_signals import PersonSignalExtractor, PersonSignals
from tiktok3k.cluster.tasks import HeartbeatCallback
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.diagnostics.timing import time_iteration, time_section
from tiktok3k.errors import InputError
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.video.reader import VideoReader
from tiktok3k.vision.boxes import DETECTION_COLUMN_COUNT
from tiktok3k.vision.letterbox import EdgeProfile, detect_active_area
from tiktok3k.vision.person_detector import PersonDetector
from tiktok3k.vision.person_tracker import DetectFunction, PersonTracker
from tiktok3k.vision.pose import PoseEstimator
from tiktok3k.vision.shots.detector import ShotDetector, compute_thumbnail_size, merge_spans
from tiktok3k.vision.siglip import ImageEncoder

_VIDEO_TOO_LONG = f"the video is over the limit of {MAX_SECONDS // 3600} hours"


class MeasureWorker:
    """Loads the models once, and stores the measurements of each task."""

    def __init__(self, dataset: DatasetDirectory, model_paths: ModelPaths) -> None:
        cv2.setNumThreads(1)
        self._dataset = dataset
        self._detector = PersonDetector(model_paths.detector)
        self._estimator = PoseEstimator(model_paths.pose)
        self._image_encoder = ImageEncoder(model_paths.image_encoder)

    def __call__(self, task: MeasureTask, heartbeat: HeartbeatCallback) -> None:
        """Measure the video of `task`, and store the result."""

        def embed_image(rgb: np.ndarray) -> np.ndarray:
            heartbeat()
            return self._image_encoder.embed_image(rgb)

        detect_people = (
            self._detector.detect_in_frame
            if task.needs_person_detection
            else lambda frame, crop: np.zeros((0, DETECTION_COLUMN_COUNT))
        )
        measurements = measure_video(task.path, detect_people, self._estimator, embed_image, heartbeat)
        measurements.write_file(self._dataset, task.source_id)


def measure_video(
    path: Path,
    detect_people: DetectFunction,
    estimator: PoseEstimator,
    embed_image: EmbedFunction | None = None,
    heartbeat: HeartbeatCallback = lambda: None,
) -> SourceMeasurements:
    """Decode `path` once and measure it. Raise `InputError` if it is unreadable, too large or too long."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(FILE_TOO_LARGE)
    frame_times_s: list[float] = []
    sizes: list[Size] = []
    with VideoReader(path) as reader:
        if reader.is_declared_longer_than(MAX_SECONDS):
            raise InputError(_VIDEO_TOO_LONG)
        shot_detector = ShotDetector(reader.fps)
        extractor = PersonSignalExtractor(PersonTracker(detect_people, estimator))
        for frame in time_iteration("decode", reader.iter_frames()):
            if frame.time_s > MAX_SECONDS:
                raise InputError(_VIDEO_TOO_LONG)
            frame_times_s.append(frame.time_s)
            sizes.append(frame.size)
            with time_section("shot detection"):
                shot_detector.process_frame(frame.to_rgb(compute_thumbnail_size(sizes[0])), frame.time_s)
            with time_section("inference"):
                extractor.process_frame(frame)
            heartbeat()
    analysis = shot_detector.finalize_shots()
    times_s = np.array([*frame_times_s, frame_times_s[-1] + 1 / reader.fps])
    person = _drop_blank_ends(extractor.finalize_signals(), times_s[:-1][~analysis.is_blank])
    size_changes = [(index, index) for index in range(1, len(sizes)) if sizes[index] != sizes[index - 1]]
    transitions = np.array(merge_spans(analysis.transitions + size_changes), np.int32).reshape(-1, 2)
    shots = []
    for start, end in np.array([0, *transitions.ravel(), len(sizes)]).reshape(-1, 2):
        if end > start:
            active_area = _detect_shot_active_area(
                times_s[start], times_s[end], sizes[start], extractor.edge_profiles, person.detections
            )
            shots.append((start, end, *sizes[start], *active_area))
    measurements = SourceMeasurements(
        fps=np.array(reader.fps),
        times=times_s,
        missing_s=np.array(max((reader.header_duration_s or 0) - times_s[-1], 0)),
        blank=analysis.is_blank,
        repeated=analysis.is_duplicate,
        damaged=np.isin(frame_times_s, [start_s for start_s, _ in reader.corrupt_spans_s]),
        camera=analysis.camera_motion.astype(np.float16),
        transitions=transitions,
        shots=np.array(shots, np.int32).reshape(-1, ShotColumn.COUNT),
        detections=person.detections,
        pose_times=person.pose_times,
        keypoints=person.keypoints,
        torso_colors=person.torso_colors,
        quality=person.quality,
        text_coverage=person.text_coverage,
        background_motion=person.background_motion,
        fingerprint=compute_fingerprint(analysis.gray_thumbnails, times_s, shots),
    )
    if not embed_image:
        return measurements
    with time_section("inference"):
        shot_spans_s = times_s[measurements.shots[:, ShotColumn.SPAN]]
        embedding_times, embeddings = extractor.content_sampler.embed_shots(shot_spans_s, embed_image)
    return replace(measurements, embedding_times=embedding_times, embeddings=embeddings)


def _drop_blank_ends(person: PersonSignals, visible_times_s: np.ndarray) -> PersonSignals:
    """Drop `person`'s boxes and poses on leading and trailing blank frames, which are uninformative."""
    if not len(visible_times_s):
        return person
    is_detection_visible, is_pose_visible = (
        (times_s >= visible_times_s[0]) & (times_s <= visible_times_s[-1])
        for times_s in (person.detections[:, TIME_COLUMN], person.pose_times)
    )
    if not is_detection_visible.any():
        return person
    return person._replace(
        detections=person.detections[is_detection_visible],
        pose_times=person.pose_times[is_pose_visible],
        keypoints=person.keypoints[is_pose_visible],
        torso_colors=person.torso_colors[is_pose_visible],
    )


def _detect_shot_active_area(
    start_s: float,
    end_s: float,
    size: Size,
    edge_profiles: Sequence[tuple[float, EdgeProfile]],
    detections: np.ndarray,
) -> Crop:
    profiles = [
        profile for time_s, profile in edge_profiles if start_s <= time_s < end_s and profile.size == size
    ]
    if not profiles:
        return Crop(0, 0, *size)
    times_s, scores = detections[:, TIME_COLUMN], detections[:, DetectionColumn.SCORE]
    boxes = detections[(times_s >= start_s) & (times_s < end_s) & (scores > 0), DetectionColumn.BOX]
    return detect_active_area(profiles, np.median(boxes, 0) * [*size, *size] if len(boxes) else None)
