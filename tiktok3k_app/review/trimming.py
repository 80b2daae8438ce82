"""Converts a trim, given in frames of a clip, into decisions at exact source frame times.

A segment is a time range of a source (an input video), and a shot is the footage between two cuts. A decision
is a stored verdict on a time range: `keep` keeps it, and `trim` cuts it off.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from curation.select.decisions import ReviewDecision
from tiktok3k.dataset.records import ClipRow
from tiktok3k.errors import require
from tiktok3k.video.timing import EPSILON_S, resample_frames


class _SourceFrame(NamedTuple):
    time_s: float
    source_index: int


def compute_trim_span(
    clip: ClipRow, times: np.ndarray, first_frame: int, last_frame: int
) -> tuple[float, float]:
    """Return the source times, end exclusive, of `clip`'s frames `first_frame` to `last_frame` inclusive.

    `times` is [source_frame_count + 1]: each source frame's timestamp, then the end of the last frame.
    """
    require(
        all(type(frame) is int and 0 <= frame < clip["frames"] for frame in (first_frame, last_frame)),
        f"Trim marks must be integers from 0 to {clip['frames'] - 1}, got {first_frame} and {last_frame}.",
    )
    require(
        first_frame <= last_frame,
        f"The end mark (frame {last_frame}) is before the start mark (frame {first_frame}).",
    )
    source_frames = (_SourceFrame(time_s, index) for index, time_s in enumerate(times[:-1].tolist()))
    frames = list(resample_frames(source_frames, clip["start_s"], clip["end_s"], clip["fps"]))
    if last_frame == len(frames) - 1:
        return frames[first_frame].time_s, clip["end_s"]
    # At a variable frame rate, consecutive clip frames can repeat one source frame.
    end_index = max(frames[last_frame + 1].source_index, frames[last_frame].source_index + 1)
    return frames[first_frame].time_s, float(times[end_index])


def list_adjoining_boundaries(
    clip: ClipRow, segments: Sequence[ClipRow], cut_times_s: Sequence[float]
) -> list[float]:
    """Return the boundaries of `clip` and of the adjacent segments of its shot that have a motion score.

    A long run of dancing is split into clips by its total length, so a trim would otherwise move these.

    Args:
        clip: The clip that is being trimmed.
        segments: All rows of the clip's source, ordered by time.
        cut_times_s: The times at which a shot of the source starts or ends.
    """
    runs = [[segments[0]]]
    for previous, segment in pairwise(segments):
        is_cut = any(abs(segment["start_s"] - time_s) < EPSILON_S for time_s in cut_times_s)
        is_unscored = previous["motion"] is None or segment["motion"] is None
        if is_cut or is_unscored:
            runs.append([])
        runs[-1].append(segment)
    run = next(run for run in runs if any(segment["clip_id"] == clip["clip_id"] for segment in run))
    return [run[0]["start_s"], *(segment["end_s"] for segment in run)]


def build_trim_decisions(
    clip: ClipRow, span_s: tuple[float, float], boundaries_s: Sequence[float]
) -> list[ReviewDecision]:
    """Return a `keep` for `span_s`, then a `trim` for each part of `clip` outside it."""
    source_id, (start_s, end_s) = clip["source_id"], span_s
    keep = ReviewDecision(
        source_id=source_id,
        start_s=start_s,
        end_s=end_s,
        verdict="keep",
        boundaries_s=sorted({*boundaries_s, *span_s}),
    )
    trims = [
        ReviewDecision(source_id=source_id, start_s=from_s, end_s=to_s, verdict="trim", reason="trimmed")
        for from_s, to_s in ((clip["start_s"], start_s), (end_s, clip["end_s"]))
        if to_s - from_s > EPSILON_S
    ]
    return [keep, *trims]
