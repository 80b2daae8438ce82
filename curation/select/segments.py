"""Partitions the frames of a source (an input video) into segments, which are the candidate clips.

A segment's frames share one label: usable, or a reason for rejection. The manifest is the user's list of
inputs, and each row may request a time span. A released clip is a row with a crop, as `export --format
release` writes it. A pinned clip is one that an earlier version of this program kept. Both keep their span
and crop. A shot is the frames between two cuts, and its active area is the frame without letterbox borders.
The measurements are the arrays that `ingest` stores for a source.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np

from curation.measure.columns import ShotColumn
from curation.measure.measurements import SourceMeasurements
from curation.select.decisions import is_approved
from curation.select.frame_labels import REASONS_BY_CODE, USABLE_CODE, label_frames
from curation.select.pinning import PinnedClip
from curation.select.records import Segment
from curation.select.scores import SegmentSamples, score_segments
from tiktok3k.dataset.layout import WHOLE_SOURCE_CROP
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.video.timing import EPSILON_S, compute_clip_fps, compute_frame_count

MAX_UNSPLIT_S = 60
"""A usable run of frames that is longer than both this and `max_seconds` is not a candidate as a whole."""
OVERRIDABLE_REASONS = ("transition", "blank", "frozen", "no_person", "second_person", "not_dancing")
"""The frame labels that a reviewer can overrule."""

RequestedSpan = tuple[float | None, float | None, str | None]
"""A manifest row's start_s, end_s and released crop. With a crop, the span is one clip whatever it shows."""

_CROP_FIELD: Final = 2  # of a `RequestedSpan`
_NO_SPAN = -1
_PART_COUNT_TOLERANCE = 1e-3


class SegmentationInput(NamedTuple):
    """A source, and the manifest rows and review decisions that determine where it is cut."""

    source_id: str
    measurements: SourceMeasurements
    spans: Sequence[RequestedSpan] = ((None, None, None),)
    """The span of each of its manifest rows."""
    boundaries_s: Sequence[float] = ()
    """The times at which a reviewer cut it."""
    approved_spans: Sequence[Sequence[float]] = ()
    """The sorted time ranges that a reviewer kept."""
    pinned_clips: Sequence[PinnedClip] = ()
    """The clips that keep their span and crop, whatever their frame labels are."""


def segment_sources(sources: Iterable[SegmentationInput], max_seconds: float) -> list[Segment]:
    """Return the segments of each of `sources` in time order, with quality scores, before `split_segments`.

    They depend on `max_seconds` only if it exceeds `MAX_UNSPLIT_S`.
    """
    segments, batch, uncropped_segments = [], [], []
    for source in sources:
        for segment, samples in _iter_segments(source, max(MAX_UNSPLIT_S, max_seconds)):
            segments.append(segment)
            if samples:
                batch.append(samples)
                if source.spans[segment["span_index"]][_CROP_FIELD] == WHOLE_SOURCE_CROP:
                    uncropped_segments.append(segment)
    score_segments(batch)
    for segment in uncropped_segments:
        if track := segment["track"]:
            # A track is the dancer's boxes over time. `VideoClip` crops a landscape video to their extent,
            # which a full-frame box after the end prevents.
            end_s, last_box = segment["end_s"], track[-4:]  # a track repeats time_s, left, top, right, bottom
            track += [end_s, *last_box, end_s + 1, 0, 0, segment["width"], segment["height"]]
    return segments


def split_segments(
    parents: Iterable[tuple[Segment, SourceMeasurements]], max_seconds: float
) -> list[Segment]:
    """Return the parts, with scores, of those `parents` that are longer than `max_seconds`.

    Each parent is a segment and its source's measurements. The segment's `pose_activity` holds the motion
    score and the limb speed of each pose.
    """
    batch = []
    for parent, measurements in parents:
        span = parent["start_frame"], parent["end_frame"]
        motion, speed = activity = np.zeros((2, len(measurements.pose_times)))
        activity[:, _find_pose_rows(measurements, *span)] = np.frombuffer(
            parent["pose_activity"] or b""
        ).reshape(2, -1)
        part_spans = list(pairwise(_find_low_motion_cuts(measurements, speed, *span, max_seconds)))
        shot = _find_shot(measurements.shots, parent["start_frame"], None)
        for start, end in part_spans if len(part_spans) > 1 else ():
            part = _build_segment(parent["source_id"], measurements, shot, start, end)
            part["span_index"], part["parent_clip_id"] = parent["span_index"], parent["clip_id"]
            batch.append(SegmentSamples.from_measurements(part, measurements, shot, motion))
    score_segments(batch)
    return [samples.segment for samples in batch]


def _iter_segments(
    source: SegmentationInput, max_seconds: float
) -> Iterator[tuple[Segment, SegmentSamples | None]]:
    """Yield each segment without scores, and if its frames are usable, the measurements to score it."""
    source_id, measurements, spans, boundaries_s, approved_spans, pinned_clips = source
    labels, times_s = label_frames(measurements), measurements.times
    frame_count = len(labels.reason_codes)
    span_indices = _assign_frames_to_spans(times_s, spans)
    codes = np.where(span_indices == _NO_SPAN, REASONS_BY_CODE.index("outside_span"), labels.reason_codes)
    # A frame of a released or pinned clip has an index into `crops`. Its labels do not apply.
    crops = [_parse_crop(crop, measurements.shots) if crop else None for _, _, crop in spans]
    is_released = np.array([*map(bool, crops), False])[span_indices]
    crop_indices = np.where(is_released, span_indices, _NO_SPAN)
    for clip, start, end in _iter_pinned_spans(measurements, pinned_clips):
        is_pinned = (span_indices[start:end] != _NO_SPAN) & ~is_released[start:end]
        crop_indices[start:end][is_pinned] = len(crops)
        crops.append(clip.crop)
    crops.append(None)  # at the index _NO_SPAN
    is_fixed = crop_indices != _NO_SPAN
    codes[is_fixed] = USABLE_CODE

    boundaries = {0, frame_count, *_find_frame_indices(times_s, boundaries_s)}
    boundaries.update((1 + np.flatnonzero(np.diff([codes, span_indices, crop_indices]).any(0))).tolist())
    boundaries.update(index for index in labels.boundaries if index < frame_count and not is_fixed[index])
    for start, end in pairwise(sorted(boundaries)):
        is_overridable = REASONS_BY_CODE[codes[start]] in OVERRIDABLE_REASONS
        if is_overridable and is_approved(times_s[start], times_s[end], approved_spans):
            codes[start:end] = USABLE_CODE
        shot = _find_shot(measurements.shots, start, crops[crop_indices[start]])
        is_whole = is_released[start] and spans[span_indices[start]][_CROP_FIELD] == WHOLE_SOURCE_CROP
        is_usable = codes[start] == USABLE_CODE
        can_split = is_usable and not is_fixed[start]
        cuts = (
            _find_low_motion_cuts(measurements, labels.speed, start, end, max_seconds)
            if can_split
            else (start, end)
        )
        for span in pairwise(cuts):
            segment = _build_segment(source_id, measurements, shot, *span, is_whole=is_whole)
            segment["frame_reason"] = REASONS_BY_CODE[codes[start]]
            segment["span_index"] = max(int(span_indices[start]), 0)
            if can_split:
                rows = _find_pose_rows(measurements, *span)
                segment["pose_activity"] = labels.motion[rows].tobytes() + labels.speed[rows].tobytes()
            if is_usable:
                yield segment, SegmentSamples.from_measurements(segment, measurements, shot, labels.motion)
            else:
                yield segment, None


def _build_segment(
    source_id: str,
    measurements: SourceMeasurements,
    shot: np.ndarray,
    start: int,
    end: int,
    is_whole: bool = False,
) -> Segment:
    """Return the frames [`start`, `end`) as a usable segment. `is_whole` is for `WHOLE_SOURCE_CROP`."""
    start_s, end_s = float(measurements.times[start]), float(measurements.times[end])
    id_salt = [WHOLE_SOURCE_CROP] if is_whole else []  # an uncropped clip needs a different `clip_id`
    fps = float(measurements.fps) if is_whole else compute_clip_fps(float(measurements.fps))
    crop_x, crop_y, width, height = shot[ShotColumn.ACTIVE_AREA].tolist()
    return {
        "clip_id": compute_short_hash(source_id, start, end - 1, *id_salt),
        "source_id": source_id,
        "start_frame": start,
        "end_frame": end,
        "start_s": start_s,
        "end_s": end_s,
        "fps": fps,
        "frames": compute_frame_count(start_s, end_s, fps),
        "crop_x": crop_x,
        "crop_y": crop_y,
        "width": width,
        "height": height,
        "frame_reason": "",
        "parent_clip_id": None,
    }


def _find_pose_rows(measurements: SourceMeasurements, start: int, end: int) -> slice:
    """Return the poses in the frames [`start`, `end`)."""
    span_s = measurements.times[start], measurements.times[end]
    return slice(*measurements.pose_times.searchsorted(span_s).tolist())


def _parse_crop(crop: str, shots: np.ndarray) -> list[int]:
    """Return the x, y, width and height of a released crop."""
    if crop == WHOLE_SOURCE_CROP:
        return [0, 0, *_find_shot(shots, 0, None)[ShotColumn.FRAME_SIZE].tolist()]
    return [int(value) for value in crop.split()]


def _iter_pinned_spans(
    measurements: SourceMeasurements, clips: Sequence[PinnedClip]
) -> Iterator[tuple[PinnedClip, int, int]]:
    """Yield each clip that stays pinned, with its frames [start, end)."""
    transition_starts, transition_ends = measurements.transitions.T
    for clip in clips:
        start, end = _find_frame_indices(measurements.times, [clip.start_s, clip.end_s])
        if clip.is_approved or not ((transition_starts < end) & (transition_ends > start)).any():
            yield clip, start, end


def _assign_frames_to_spans(times_s: np.ndarray, spans: Sequence[RequestedSpan]) -> np.ndarray:
    """Return, for each frame, the index of the first span that contains it, or `_NO_SPAN`.

    Spans with the crop `WHOLE_SOURCE_CROP` precede the others.
    """
    span_indices = np.full(len(times_s) - 1, _NO_SPAN)
    for index in sorted(
        range(len(spans)), key=lambda index: (spans[index][_CROP_FIELD] == WHOLE_SOURCE_CROP, -index)
    ):
        start_s, end_s, _ = spans[index]
        start, end = _find_frame_indices(times_s, [start_s or 0, math.inf if end_s is None else end_s])
        span_indices[start:end] = index
    return span_indices


def _find_shot(shots: np.ndarray, frame_index: int, crop: Sequence[int] | None) -> np.ndarray:
    """Return a copy of the last shot that starts by `frame_index`, with `crop` as its active area."""
    index = max(int(shots[:, ShotColumn.START].searchsorted(frame_index, "right")) - 1, 0)
    shot = shots[index].astype(int) if len(shots) else np.zeros(ShotColumn.COUNT, int)
    if crop:
        shot[ShotColumn.ACTIVE_AREA] = crop
    return shot


def _find_frame_indices(frame_times_s: np.ndarray, times_s: Sequence[float]) -> list[int]:
    """Return the index of the first frame at or after each of `times_s`."""
    return frame_times_s[:-1].searchsorted([time_s - EPSILON_S for time_s in times_s]).tolist()


def _find_low_motion_cuts(
    measurements: SourceMeasurements, speed: np.ndarray, start: int, end: int, max_seconds: float
) -> list[int]:
    """Return `start`, `end` and the fewest cuts between them, each where the limb `speed` is lowest.

    Each part lasts from half of `max_seconds` to `max_seconds`.
    """
    times_s, cuts = measurements.times, [start]
    part_count = math.ceil((times_s[end] - times_s[start]) / max_seconds - _PART_COUNT_TOLERANCE)
    for remaining_count in range(part_count - 1, 0, -1):
        earliest_s = max(times_s[cuts[-1]] + max_seconds / 2, times_s[end] - remaining_count * max_seconds)
        latest_s = min(times_s[cuts[-1]] + max_seconds, times_s[end] - remaining_count * max_seconds / 2)
        low, high = measurements.pose_times.searchsorted([earliest_s, latest_s]).tolist()
        if high > low:
            padded = np.concatenate([speed[low : low + 1], speed[low:high], speed[high - 1 : high]])
            smoothed_speed = (padded[:-2] + padded[1:-1] + padded[2:]) / 3
            time_s = measurements.pose_times[low + smoothed_speed.argmin()]
        else:
            time_s = (earliest_s + latest_s) / 2
        cuts += _find_frame_indices(times_s, [time_s])
    return sorted({*cuts, end})
