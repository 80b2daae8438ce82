"""Computes the scores of segments (candidate clips) that show one person, in batches.

A segment's framing is how much of the body is visible, and its track is the dancer's bounding box over time.
A shot is the frames between two cuts, and its active area is the frame without letterbox borders. The
measurements are the arrays that `ingest` stores for a video. No result depends on the rest of its batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from curation.measure.columns import TIME_COLUMN, DetectionColumn, QualityColumn, ShotColumn, TextColumn
from curation.measure.measurements import FINGERPRINT_HZ, SourceMeasurements
from curation.select.batching import group_by_shape, map_stacked
from curation.select.content.classification import classify_cameras, classify_contents, sum_embeddings
from curation.select.content.movement import compute_dance_logits_from_poses
from curation.select.framing import classify_framings
from curation.select.motion_score import WINDOW_S
from curation.select.records import Segment, get_duration_s
from tiktok3k.body.keypoints import CONFIDENCE_COLUMN
from tiktok3k.vision.trajectory import POSE_HZ, compute_box_tracks, compute_torso_length

MIN_DANCE_S = 2.0
"""A shorter dance cannot be distinguished from a gesture."""

_SCORE_DECIMALS = 4

# The values at which each factor of `quality` reaches 1.
_SUFFICIENT_MOTION = 0.45
_SUFFICIENT_DANCER_HEIGHT = 0.6
_SUFFICIENT_SHARPNESS = 0.4
_SUFFICIENT_EXPOSURE_MARGIN = 0.25
_SUFFICIENT_SHORT_SIDE = 1080
_SUFFICIENT_DURATION_S = 10
_TEXT_PENALTY = 10
_FRAMING_FACTORS = {"full": 1, "knees": 0.8, "upper": 0.6, "face": 0.6}
_MIN_QUALITY_FACTOR = 0.05
_SCENE_HASH_BITS = 1 << np.arange(16)


class SegmentSamples(NamedTuple):
    """A segment, and the rows of its video's measurements that lie in it."""

    segment: Segment
    shot: np.ndarray
    """Its row of `SourceMeasurements.shots`."""
    pose_times: np.ndarray
    keypoints: np.ndarray
    motion: np.ndarray
    """[pose_count]: how much the limbs move. This and the two arrays above omit frames without a person."""
    detections: np.ndarray
    """The bounding boxes and their scores, only for frames with a person."""
    quality: np.ndarray
    text_coverage: np.ndarray
    background_motion: np.ndarray
    camera_distance: float
    """The total camera motion, as a fraction of the frame's longer side."""
    fingerprint: np.ndarray
    """[frame_count, 8, 8]: grayscale thumbnails."""
    embedding_sums: tuple[np.ndarray, np.ndarray] | None
    """The sums of the frame embeddings over the segment and over its shot."""

    @classmethod
    def from_measurements(
        cls, segment: Segment, measurements: SourceMeasurements, shot: np.ndarray, motion: np.ndarray
    ) -> SegmentSamples:
        """Select the samples of `segment`. `motion` has a score for each of the video's `pose_times`."""
        start_s, end_s = segment["start_s"], segment["end_s"]
        span_s = np.array([start_s, end_s])

        def select_rows(samples: np.ndarray) -> np.ndarray:
            start, end = samples[:, TIME_COLUMN].searchsorted(span_s).tolist()
            return samples[start:end]

        poses = slice(*measurements.pose_times.searchsorted(span_s).tolist())
        has_pose = measurements.keypoints[poses, :, CONFIDENCE_COLUMN].any(1)
        pose_rows = poses if has_pose.all() else poses.start + has_pose.nonzero()[0]
        detections = select_rows(measurements.detections)
        return cls(
            segment,
            shot,
            measurements.pose_times[pose_rows],
            measurements.keypoints[pose_rows],
            motion[pose_rows],
            detections[detections[:, DetectionColumn.SCORE] > 0],
            select_rows(measurements.quality),
            select_rows(measurements.text_coverage),
            select_rows(measurements.background_motion),
            measurements.camera[segment["start_frame"] + 1 : segment["end_frame"]].sum(dtype=np.float64),
            measurements.fingerprint[int(start_s * FINGERPRINT_HZ) : int(end_s * FINGERPRINT_HZ)],
            sum_embeddings(measurements, shot, span_s),
        )


def score_segments(batch: Sequence[SegmentSamples]) -> None:
    """Set the scores, tags, `framing`, `track`, `embedding` and `scene_hash` of each segment of `batch`."""
    if not batch:
        return
    shots = np.array([samples.shot for samples in batch])
    durations_s = np.array([get_duration_s(samples.segment) for samples in batch])
    motion, movement_logits = np.zeros((2, len(batch)))
    for indices in group_by_shape(samples.keypoints for samples in batch):
        motion[indices], movement_logits[indices] = _score_poses(
            [batch[index] for index in indices], shots[indices], durations_s[indices]
        )
    box_heights, person_scores = map_stacked(_summarize_detections, [x.detections for x in batch]).T
    quality = map_stacked(_compute_medians, [samples.quality for samples in batch])
    text = map_stacked(_compute_medians, [samples.text_coverage for samples in batch])
    (_, frame_heights), active_sizes = shots[:, ShotColumn.FRAME_SIZE].T, shots[:, ShotColumn.ACTIVE_SIZE]
    _, active_heights = active_sizes.T
    scores = {
        "motion": motion,
        "person_score": person_scores,
        "dancer_height": np.minimum(box_heights * frame_heights / active_heights, 1),
        "sharpness": quality[:, QualityColumn.SHARPNESS],
        "brightness": quality[:, QualityColumn.BRIGHTNESS],
        "camera_motion": np.array([samples.camera_distance for samples in batch]) / durations_s,
        "text_on_dancer": text[:, TextColumn.DANCER_COVERAGE],
        "text_in_picture": text[:, TextColumn.FRAME_COVERAGE],
    }
    framings = [samples.segment["framing"] for samples in batch]
    scores["quality"] = _compute_quality(scores, framings, active_sizes.min(1), durations_s)
    _set_columns(batch, scores)

    if selected := [samples for samples in batch if len(samples.background_motion)]:
        _, speeds = map_stacked(_compute_medians, [samples.background_motion for samples in selected]).T
        _set_columns(selected, classify_cameras(speeds))
    if selected := [samples for samples in batch if len(samples.fingerprint)]:
        scene_hashes = map_stacked(_compute_scene_hashes, [samples.fingerprint for samples in selected])
        _set_columns(selected, {"scene_hash": scene_hashes})
    if indices := [index for index, samples in enumerate(batch) if samples.embedding_sums]:
        selected = [batch[index] for index in indices]
        segment_sums, shot_sums = np.array([samples.embedding_sums for samples in selected]).swapaxes(0, 1)
        _set_columns(selected, classify_contents(segment_sums, shot_sums, movement_logits[indices]))


def _set_columns(batch: Sequence[SegmentSamples], columns: Mapping[str, Any]) -> None:
    """Store a value of each of `columns`, which are lists or arrays, in each segment. Floats are rounded."""
    segments: list[Any] = [samples.segment for samples in batch]
    for name, column in columns.items():
        values = column if isinstance(column, list) else column.tolist()
        if isinstance(values[0], float):
            values = [round(value, _SCORE_DECIMALS) for value in values]
        for segment, value in zip(segments, values, strict=True):
            segment[name] = value


def _score_poses(
    batch: Sequence[SegmentSamples], shots: np.ndarray, durations_s: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Set `framing` and `track` for segments with equally many poses. Return the motion and dance logits."""
    keypoints = _convert_to_pixels(np.array([samples.keypoints for samples in batch]), shots)
    pose_count, active_sizes = keypoints.shape[1], shots[:, ShotColumn.ACTIVE_SIZE]
    framings, motion = classify_framings(keypoints, active_sizes), np.zeros(len(batch))
    if pose_count:
        torso_lengths, times_s = compute_torso_length(keypoints), np.array([x.pose_times for x in batch])
        tracks = compute_box_tracks(times_s, keypoints, torso_lengths, active_sizes)
    else:
        torso_lengths, tracks = np.zeros((len(batch), 0)), [[] for _ in batch]
    _set_columns(batch, {"framing": framings, "track": tracks})
    if pose_count >= MIN_DANCE_S * POSE_HZ:
        # One step or gesture can fill a short segment, so the time up to `WINDOW_S` counts as static.
        motion = np.array([x.motion for x in batch]).mean(1) * np.minimum(durations_s / WINDOW_S, 1)
        motion[np.equal(framings, "face")] = 0
    return motion, compute_dance_logits_from_poses(keypoints, torso_lengths, motion)


def _convert_to_pixels(keypoints: np.ndarray, shots: np.ndarray) -> np.ndarray:
    """Map normalized `keypoints` [segment_count, pose_count, 33, 3] to float64 pixels of the active area."""
    # The poses are innermost in memory, since NumPy is slow along an innermost axis of length 3.
    result = keypoints.transpose(3, 2, 0, 1).astype(np.float64, order="C")
    xy = result[:CONFIDENCE_COLUMN]  # [2, 33, segment_count, pose_count]
    xy *= shots[:, ShotColumn.FRAME_SIZE].T[:, None, :, None]
    xy -= shots[:, ShotColumn.ACTIVE_ORIGIN].T[:, None, :, None]
    return result.transpose(2, 3, 1, 0)


def _compute_medians(samples: np.ndarray) -> np.ndarray:
    """Return the medians of `samples` [segment_count, sample_count, ...], or zeros without samples."""
    return np.median(samples, 1) if samples.shape[1] else samples.sum(1)


def _summarize_detections(detections: np.ndarray) -> np.ndarray:
    """Return [segment_count, 2]: the median height and score of the boxes."""
    heights = detections[..., DetectionColumn.BOTTOM] - detections[..., DetectionColumn.TOP]
    return _compute_medians(np.stack([heights, detections[..., DetectionColumn.SCORE]], -1))


def _compute_scene_hashes(fingerprints: np.ndarray) -> np.ndarray:
    """Return 16 bits per segment: the pixels of its mean frame, at 4x4, that are brighter than the median."""
    pixels = fingerprints.mean(1, np.float32).reshape(-1, 4, 2, 4, 2).mean((2, 4)).reshape(-1, 16)
    return (pixels > np.median(pixels, 1, keepdims=True)) @ _SCENE_HASH_BITS


def _compute_quality(
    scores: Mapping[str, np.ndarray],
    framings: Sequence[str],
    short_sides: np.ndarray,
    durations_s: np.ndarray,
) -> np.ndarray:
    """Return the ranking scores from 0 to 1: the geometric mean of `scores`, each normalized and clipped."""
    factors = [
        scores["motion"] / _SUFFICIENT_MOTION,
        scores["dancer_height"] / _SUFFICIENT_DANCER_HEIGHT,
        scores["sharpness"] / _SUFFICIENT_SHARPNESS,
        np.minimum(scores["brightness"], 1 - scores["brightness"]) / _SUFFICIENT_EXPOSURE_MARGIN,
        1 - scores["camera_motion"],
        1 - _TEXT_PENALTY * scores["text_on_dancer"],
        [_FRAMING_FACTORS[framing] for framing in framings],
        short_sides / _SUFFICIENT_SHORT_SIDE,
        durations_s / _SUFFICIENT_DURATION_S,
    ]
    return np.exp(np.log(np.column_stack(factors).clip(_MIN_QUALITY_FACTOR, 1)).mean(1))
