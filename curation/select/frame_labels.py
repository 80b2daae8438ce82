"""Labels each frame of a source as usable, or with the reason for which it is not.

A source is an input video, and a shot is the frames between two cuts. Detections come from the person
detector about once a second, and poses from the pose model `POSE_HZ` times a second. A track is one person's
consecutive poses. The measurements are the arrays that `ingest` stores for a source.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from curation.measure.columns import TIME_COLUMN, DetectionColumn, ShotColumn
from curation.measure.measurements import SourceMeasurements
from curation.select.camera_approach import find_camera_approach
from curation.select.motion_score import compute_motion_score
from curation.select.rules import REASONS
from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, XY_COLUMNS
from tiktok3k.sequences import compute_running_median, find_true_runs
from tiktok3k.vision.landmarks import TORSO_INDICES
from tiktok3k.vision.trajectory import POSE_HZ, SECONDARY_PERSON_THRESHOLD, compute_torso_length

REASONS_BY_CODE = ("", *REASONS)
USABLE_CODE = 0
MIN_FROZEN_S = 1.0
MAX_FRAME_GAP_S = 0.5
MAX_FRAME_GAP_PERIODS = 2.5
"""A frame that lasts longer than both of these precedes missing frames."""
TRUNCATED_FRAME_COUNT = 3
"""The number of frames at the end of a truncated video that count as corrupt."""
MIN_MISSED_POSE_COUNT = 3
"""Fewer consecutive samples without a pose are ignored."""
MIN_DETECTION_RUN_S = 0.3
"""Shorter runs without a person, or with a second one, are errors of the models."""
MAX_UNCONFIRMED_S = 2.5
"""For this long, one of the detector and the pose model suffices to show that the dancer is in view."""
MIN_UNCONFIRMED_SCORE = 0.95
"""The detector score that suffices while there is no pose."""
VOTE_RADIUS_S = 3.0
"""Each detection of a second person has a vote: 1 for a real person, -1 for a reflection or a poster. The
votes are summed over this time on either side.
"""
STATIC_MOTION_THRESHOLD = 0.09
STATIC_MOTION_RATIO = 0.25
"""Of the highest motion in the shot. It lowers the threshold for a slow or slowed dance."""
MIN_STATIC_MOTION_THRESHOLD = 0.05
MIN_STATIC_S = 3.0
"""A shorter pause is part of the dance."""
MAX_DETECTION_GAP_S = 3.0
"""A second person who is undetected for less than this counts as present."""
MIN_TRACK_POSE_COUNT = 6
POSITION_MEDIAN_RADIUS = 2
COLOR_CHECK_JUMP_THRESHOLD = 0.8
"""In torso lengths between two poses. Above it, or after a gap, the torso colors are compared."""
MAX_JUMP_PER_POSE = 1.5
"""In torso lengths. A larger jump is a change of person whatever the colors are."""
COLOR_WINDOW_POSE_COUNT = 2 * POSE_HZ
MAX_COLOR_DIFFERENCE = 70
"""In any RGB channel, from 0 to 255."""


@dataclass(frozen=True)
class FrameLabels:
    """The labels of one source."""

    reason_codes: np.ndarray
    """[frame_count]: indices into `REASONS_BY_CODE`."""
    boundaries: list[int]
    """The frames at which another shot or another person begins."""
    motion: np.ndarray
    speed: np.ndarray
    """[pose_count] each: the limb motion score over a sliding window, and the instantaneous limb speed."""

    def mark_spans(self, reason: str, spans: Iterable[tuple[int, int]]) -> None:
        """Give `reason` to the frames in `spans` that have none yet."""
        for start, end in spans:
            codes = self.reason_codes[start:end]
            codes[codes == USABLE_CODE] = REASONS_BY_CODE.index(reason)


class _ShotSamples:
    """The samples of one time series (detections or poses) that lie in the frames [`start`, `end`)."""

    def __init__(self, sample_times_s: np.ndarray, frame_times_s: np.ndarray, start: int, end: int) -> None:
        self.rows = slice(*np.searchsorted(sample_times_s, frame_times_s[[start, end]]).tolist())
        self.frame_indices = np.searchsorted(frame_times_s, sample_times_s[self.rows])
        self.shot_span = start, end
        self._padded_indices = [start - 1, *self.frame_indices.tolist(), end]

    def select_rows(self, start: int, end: int) -> slice:
        """Return the samples in the frames [`start`, `end`), relative to `rows`."""
        return slice(*np.searchsorted(self.frame_indices, [start, end]).tolist())

    def find_frame_spans(self, flags: np.ndarray, min_run_length: int = 1) -> list[tuple[int, int]]:
        """Return, for each run of true `flags`, all frames between the unflagged samples on either side."""
        min_run_length = min(min_run_length, len(flags))
        return [
            (self._padded_indices[start] + 1, self._padded_indices[end + 1])
            for start, end in find_true_runs(flags)
            if end - start >= min_run_length
        ]


def label_frames(measurements: SourceMeasurements) -> FrameLabels:
    """Label the frames. Each gets the first reason that applies, and one outside every shot `transition`."""
    reason_codes = np.full(len(measurements.times) - 1, REASONS_BY_CODE.index("transition"), np.int8)
    for start, end in measurements.shots[:, ShotColumn.SPAN].tolist():
        reason_codes[start:end] = USABLE_CODE
    motion, speed = np.zeros((2, len(measurements.pose_times)))
    labels = FrameLabels(reason_codes, [], motion, speed)
    _label_video_defects(labels, measurements)
    detections = measurements.detections
    has_second_person = _detect_multiple_people(detections)
    for shot in measurements.shots.tolist():
        start, end = shot[ShotColumn.SPAN]
        labels.boundaries.extend((start, end))
        samples = _ShotSamples(detections[:, TIME_COLUMN], measurements.times, start, end)
        labels.mark_spans("second_person", samples.find_frame_spans(has_second_person[samples.rows]))
        poses = _ShotSamples(measurements.pose_times, measurements.times, start, end)
        _label_absence(labels, measurements, samples, poses)
        _label_poses(labels, measurements, shot, poses)
    return labels


def _label_absence(
    labels: FrameLabels, measurements: SourceMeasurements, detections: _ShotSamples, poses: _ShotSamples
) -> None:
    """Label the frames of one shot on which the detector or the pose model finds nobody."""
    times_s, scores = measurements.detections[detections.rows][:, [TIME_COLUMN, DetectionColumn.SCORE]].T
    has_pose = measurements.keypoints[poses.rows, :, CONFIDENCE_COLUMN].any(1)
    if not has_pose.any():
        labels.mark_spans("no_person", [poses.shot_span])
        return

    def is_brief(start: int, end: int) -> bool:
        return measurements.times[end] - measurements.times[start] <= MAX_UNCONFIRMED_S

    for start, end in detections.find_frame_spans(_drop_short_runs(times_s, scores == 0)):
        if not (is_brief(start, end) and has_pose[poses.select_rows(start, end)].all()):
            labels.mark_spans("no_person", [(start, end)])
    for start, end in poses.find_frame_spans(~has_pose, MIN_MISSED_POSE_COUNT):
        gap_scores = scores[detections.select_rows(start, end)]
        is_inside_shot = start not in poses.shot_span and end not in poses.shot_span
        is_detected = len(gap_scores) and gap_scores.min() >= MIN_UNCONFIRMED_SCORE
        if not (is_brief(start, end) and is_inside_shot and is_detected):
            labels.mark_spans("no_person", [(start, end)])


def _drop_short_runs(times_s: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return `flags` without the runs that last less than `MIN_DETECTION_RUN_S`, unless one covers all."""
    flags = flags.copy()
    for start, end in find_true_runs(flags):
        is_long = times_s[end - 1] - times_s[start] >= MIN_DETECTION_RUN_S
        flags[start:end] = is_long or end - start == len(flags)
    return flags


def _label_video_defects(labels: FrameLabels, measurements: SourceMeasurements) -> None:
    times_s, frame_count = measurements.times, len(labels.reason_codes)
    max_gap_s = max(MAX_FRAME_GAP_S, MAX_FRAME_GAP_PERIODS / measurements.fps)
    labels.mark_spans("damaged", find_true_runs(measurements.damaged | (np.diff(times_s) > max_gap_s)))
    if measurements.missing_s > MAX_FRAME_GAP_S:
        labels.mark_spans("damaged", [(max(frame_count - TRUNCATED_FRAME_COUNT, 0), frame_count)])
    labels.mark_spans("blank", find_true_runs(measurements.blank))
    for start, end in find_true_runs(measurements.repeated):
        if times_s[end] - times_s[start] >= MIN_FROZEN_S:
            labels.mark_spans("frozen", [(start, end)])


def _label_poses(
    labels: FrameLabels, measurements: SourceMeasurements, shot: list[int], poses: _ShotSamples
) -> None:
    """Label the frames of `shot` without dance, and add the changes of person."""
    keypoints = measurements.keypoints[poses.rows].astype(np.float32) * [*shot[ShotColumn.FRAME_SIZE], 1]
    colors, frame_indices = measurements.torso_colors[poses.rows], poses.frame_indices
    has_pose = keypoints[..., CONFIDENCE_COLUMN].any(1)
    is_walking = np.zeros(len(keypoints), bool)  # to or from the camera, to stop or start the recording
    for run_start, run_end in find_true_runs(labels.reason_codes[frame_indices] == USABLE_CODE):
        pose_indices = run_start + np.flatnonzero(has_pose[run_start:run_end])
        changes = _find_person_changes(keypoints[pose_indices], colors[pose_indices], pose_indices)
        for track_indices in np.split(pose_indices, changes) if len(pose_indices) else []:
            rows = poses.rows.start + track_indices
            labels.motion[rows], labels.speed[rows] = compute_motion_score(keypoints[track_indices])
            is_walking[track_indices] = find_camera_approach(keypoints[track_indices])
        for index in changes:
            previous_frame, next_frame = frame_indices[pose_indices[[index - 1, index]]].tolist()
            labels.mark_spans("no_person", [(previous_frame + 1, next_frame)])
            labels.boundaries.append(next_frame)
    is_usable = labels.reason_codes[frame_indices] == USABLE_CODE
    motion = labels.motion[poses.rows]
    relative_threshold = max(STATIC_MOTION_RATIO * motion.max(initial=0), MIN_STATIC_MOTION_THRESHOLD)
    is_static = (motion < min(relative_threshold, STATIC_MOTION_THRESHOLD)) & is_usable
    labels.mark_spans("not_dancing", poses.find_frame_spans(is_static, round(MIN_STATIC_S * POSE_HZ)))
    labels.mark_spans("not_dancing", poses.find_frame_spans(is_walking))


def _detect_multiple_people(detections: np.ndarray) -> np.ndarray:
    """Return whether each detection shows a second person, who stays while the score is above 0."""
    times_s, scores = detections[:, TIME_COLUMN], detections[:, DetectionColumn.SECONDARY_SCORE]
    if not scores.any():
        return np.zeros(len(times_s), bool)
    votes = detections[:, DetectionColumn.SECONDARY_VOTE :].sum(1)  # 0 where the column is absent
    cumulative_votes = np.concatenate([[0], votes.cumsum()])
    starts, ends = np.searchsorted(times_s, [times_s - VOTE_RADIUS_S, times_s + VOTE_RADIUS_S])
    scores = scores * (cumulative_votes[ends] >= cumulative_votes[starts])
    is_confident = scores >= SECONDARY_PERSON_THRESHOLD
    has_second_person = np.zeros(len(times_s), bool)
    for start, end in find_true_runs(scores > 0):
        confident_times_s = times_s[start:end][is_confident[start:end]]
        has_second_person[start:end] = (
            len(confident_times_s) and np.ptp(confident_times_s) >= MIN_DETECTION_RUN_S
        )
    indices = np.flatnonzero(is_confident)
    for group in np.split(indices, 1 + np.flatnonzero(np.diff(times_s[indices]) > MAX_DETECTION_GAP_S)):
        if has_second_person[group].any():
            has_second_person[group[0] : group[-1] + 1] = True
    return has_second_person


def _find_person_changes(keypoints: np.ndarray, colors: np.ndarray, pose_indices: np.ndarray) -> list[int]:
    """Return the rows at which the track jumps, or resumes after a gap with another torso color."""
    if len(keypoints) < MIN_TRACK_POSE_COUNT:
        return []
    centers = keypoints[:, TORSO_INDICES, XY_COLUMNS].mean(1)
    # A median filter preserves a step and removes an outlier.
    centers = compute_running_median(centers, POSITION_MEDIAN_RADIUS)
    jumps = np.linalg.norm(np.diff(centers, axis=0), axis=-1) / compute_torso_length(keypoints)[1:]
    gaps, changes = np.diff(pose_indices), []
    for index in 1 + np.flatnonzero((jumps > COLOR_CHECK_JUMP_THRESHOLD) | (gaps > 1)):
        color_before = np.median(colors[max(index - COLOR_WINDOW_POSE_COUNT, 0) : index], 0)
        color_after = np.median(colors[index : index + COLOR_WINDOW_POSE_COUNT], 0)
        if (
            jumps[index - 1] > MAX_JUMP_PER_POSE * gaps[index - 1]
            or np.abs(color_before - color_after).max() > MAX_COLOR_DIFFERENCE
        ):
            changes.append(int(index))
    return changes
