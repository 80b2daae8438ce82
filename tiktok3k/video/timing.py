"""Resamples a video's frames to a clip's frame rate. Clip selection and annotation share this code."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Protocol

MAX_FPS = 30.5
EPSILON_S = 1e-4
"""Times closer than this are the same instant."""
_FRAME_COUNT_TOLERANCE = 0.1
"""In frames. It absorbs the rounding of timestamps."""
_MAX_RATE_DENOMINATOR = 1001
"""The denominator of television frame rates, such as 30000/1001."""


class HasTimestamp(Protocol):
    """A frame, or anything else with a presentation time."""

    @property
    def time_s(self) -> float:
        """The presentation time in seconds."""


def convert_to_frame_rate(fps: float) -> Fraction:
    """Return `fps` as the rational number that a container stores."""
    return Fraction(fps).limit_denominator(_MAX_RATE_DENOMINATOR)


def compute_clip_fps(nominal_fps: float) -> float:
    """Divide `nominal_fps` by the smallest integer that gives at most `MAX_FPS`."""
    return nominal_fps / math.ceil(nominal_fps / MAX_FPS)


def compute_frame_count(start_s: float, end_s: float, fps: float) -> int:
    """Count the times `start_s + index / fps` that precede `end_s`. The result is at least 1."""
    return max(1, math.ceil((end_s - start_s) * fps - _FRAME_COUNT_TOLERANCE))


def resample_frames[T: HasTimestamp](
    frames: Iterable[T], start_s: float, end_s: float, fps: float
) -> Iterator[T]:
    """For each clip frame, yield the frame in [start_s, end_s) that is nearest `start_s + index / fps`.

    Yields `compute_frame_count` frames, or none if no frame lies in the span.
    """
    frame_count, index = compute_frame_count(start_s, end_s, fps), 0
    previous_frame: T | None = None
    for frame in frames:
        if frame.time_s < start_s - EPSILON_S:
            continue
        if frame.time_s >= end_s - EPSILON_S:
            break
        while previous_frame is not None and index < frame_count:
            if start_s + index / fps > (previous_frame.time_s + frame.time_s) / 2 + EPSILON_S:
                break
            yield previous_frame
            index += 1
        previous_frame = frame
    if previous_frame is not None:
        yield from [previous_frame] * (frame_count - index)
