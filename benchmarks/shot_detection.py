"""The accuracy of shot detection: recall of jump cuts and gradual transitions, and false detections.

A jump cut deletes frames within one shot. A gradual transition is a dissolve, a wipe, or a push, in which one
shot slides the other out. A variant is an edit that adds no transition, such as a new frame rate.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator
from scenedetect import AdaptiveDetector, detect

from benchmarks.common import parse_transitions, read_labels, report_metric
from benchmarks.shot_variants import (
    SHOT_MARGIN_S,
    TRANSITION_KINDS,
    TRANSITION_RANGE_S,
    VARIANTS,
    Video,
    feed_detector,
    iter_continuous_videos,
    read_video,
    render_transition,
    splice_jump_cut,
)
from tiktok3k.cli import create_app, run_app
from tiktok3k.errors import Tiktok3kError
from tiktok3k.vision.shots.spans import Span

_TOLERANCE_FRAMES = 1
_VARIANT_EXCERPT_S = 8
"""Variants use an excerpt of this duration. The original is also checked whole."""
_MIN_COVERED_FRACTION = 0.8
_MAX_SPAN_EXCESS_S = 0.6
"""A gradual transition is found if one span covers most of it, and exceeds it by at most this."""
_MAX_BROADCAST_S = 3600


def measure_variants(
    video_directory: Path,
    labels: Path,
    split: Literal["dev", "test"] = "dev",
    jump_count: int = 2,
    transition_count: int = 180,
    seed: int = 0,
) -> None:
    """Measure jump cut recall, false cuts and gradual transition recall on variants of continuous videos.

    Args:
        video_directory: The videos.
        labels: A CSV table with the columns `file`, `verdict` (`keep` for a dance), `cuts_s` (`none` for a
            continuous video), `dance_intervals_s` (such as `1.5-20`) and `split`.
        split: The rows to use.
        jump_count: Jump cuts for each variant of each dance. Each deletes 0.5 to 3 s.
        transition_count: Dissolves, wipes and pushes between two videos, half of them under a static caption.
        seed: Selects the excerpts, the variants' parameters and the transitions.
    """
    cv2.setNumThreads(1)
    videos = list(iter_continuous_videos(video_directory, labels, split))
    report_accuracy(videos, jump_count, transition_count, seed)


def report_accuracy(videos: Sequence[Video], jump_count: int, transition_count: int, seed: int) -> None:
    """Print each error, and the three metrics of `measure_variants`."""
    dances = [video for video in videos if video.is_dance]
    shots = [video for video in videos if video.duration_s >= TRANSITION_RANGE_S[1] + SHOT_MARGIN_S]
    if not dances or len(shots) < 2:
        raise Tiktok3kError(f"Expected a continuous dance and two videos, got {len(dances)} and {len(shots)}")
    jump_random, transition_random = np.random.default_rng(seed).spawn(2)
    jump_results, transition_results = defaultdict(list), defaultdict(list)
    false_cut_counts = dict.fromkeys(VARIANTS, 0)
    checked_s = 0.0
    for dance in dances:
        for name, apply_variant in VARIANTS.items():
            excerpt = dance.trim_interval(*dance.dance_interval_s).sample_excerpt(
                _VARIANT_EXCERPT_S, jump_random
            )
            variant = apply_variant(excerpt, jump_random)
            continuous = dance if name == "original" else variant
            checked_s += continuous.duration_s
            false_cut_counts[name] += _count_false_cuts(continuous, name)
            for _ in range(jump_count):
                if spliced := splice_jump_cut(variant, jump_random):
                    jump_results[name].append(_check_jump_cut(*spliced, name))
    for index in range(transition_count):
        kind, has_overlay = TRANSITION_KINDS[index % len(TRANSITION_KINDS)], index % 2 == 1
        name = f"{kind} under a caption" if has_overlay else kind
        transition_results[name].append(_check_transition(shots, kind, has_overlay, transition_random))

    _report_recall("Jump cuts found within a frame", jump_results, min_percent=97)
    report_metric(
        f"False cuts and transitions in {len(dances)} dances, {len(VARIANTS)} variants and {checked_s:.0f} s",
        sum(false_cut_counts.values()),
        max_value=0,
    )
    print("  " + ", ".join(f"{name} {count}" for name, count in false_cut_counts.items()))
    _report_recall("Gradual transitions found", transition_results, min_percent=90)


def measure_broadcasts(footage_directory: Path) -> None:
    """Compare with PySceneDetect's `AdaptiveDetector` on the labeled videos named `cuts_*`.

    Args:
        footage_directory: Videos and a labels.csv. Its `cuts` are frame indices, or `a-b` if gradual.
    """
    cv2.setNumThreads(1)
    counts = defaultdict(list)
    for path, row in read_labels(footage_directory).items():
        if path.name.startswith("cuts_"):
            labeled = parse_transitions(row["cuts"])
            adaptive_cuts = [(start.frame_num,) * 2 for start, _ in detect(str(path), AdaptiveDetector())[1:]]
            detected = _detect_transitions(read_video(path, _MAX_BROADCAST_S))
            counts["AdaptiveDetector"].append(_count_matches(adaptive_cuts, labeled))
            counts["ShotDetector"].append(_count_matches(detected, labeled))
    for name, rows in counts.items():
        matched_count, detected_count, labeled_count, matched_gradual_count, gradual_count = np.sum(rows, 0)
        report_metric(f"F1 of {name}", 2 * matched_count / (detected_count + labeled_count))
        report_metric(f"Gradual transitions found by {name}, of {gradual_count}", matched_gradual_count)


def _detect_transitions(video: Video) -> list[Span]:
    return feed_detector(video).finalize_shots().transitions


def _count_false_cuts(video: Video, variant_name: str) -> int:
    spans = _detect_transitions(video)
    for start, end in spans:
        print(f"false: {video.name}, {variant_name}, frames {start}-{end} of {len(video.frames)}")
    return len(spans)


def _check_jump_cut(video: Video, cut_index: int, variant_name: str) -> bool:
    detected = _detect_transitions(video)
    is_found = any(start == end and abs(start - cut_index) <= _TOLERANCE_FRAMES for start, end in detected)
    if not is_found:
        print(f"missed jump cut: {video.name}, {variant_name}, frame {cut_index}, detected {detected}")
    return is_found


def _check_transition(shots: Sequence[Video], kind: str, has_overlay: bool, random: Generator) -> bool:
    first, second = (shots[index] for index in random.choice(len(shots), 2, replace=False))
    video, (expected_start, expected_end) = render_transition(first, second, kind, has_overlay, random)
    detected = _detect_transitions(video)
    is_found = any(
        min(end, expected_end) - max(start, expected_start)
        >= _MIN_COVERED_FRACTION * (expected_end - expected_start)
        and max(expected_start - start, end - expected_end) <= _MAX_SPAN_EXCESS_S * video.fps
        for start, end in detected
    )
    if not is_found:
        print(f"missed {kind}: {video.name}, frames {expected_start}-{expected_end}, detected {detected}")
    return is_found


def _report_recall(label: str, results: dict[str, list[bool]], min_percent: float) -> None:
    if flags := [is_found for group in results.values() for is_found in group]:
        report_metric(f"{label}, {sum(flags)} of {len(flags)}", 100 * np.mean(flags), min_percent, unit="%")
        print("  " + ", ".join(f"{name} {sum(group)}/{len(group)}" for name, group in results.items()))


def _count_matches(detected: list[Span], labeled: list[Span]) -> tuple[int, ...]:
    """Match each detection to at most one overlapping label.

    Returns:
        The counts of matched, detected and labeled transitions, and of matched and labeled gradual ones.
    """
    unmatched, matched = list(detected), []
    for start, end in labeled:
        for span in unmatched:
            if span[0] <= end + _TOLERANCE_FRAMES and span[1] >= start - _TOLERANCE_FRAMES:
                unmatched.remove(span)
                matched.append((start, end))
                break
    gradual_counts = (sum(end > start for start, end in spans) for spans in (matched, labeled))
    return len(matched), len(detected), len(labeled), *gradual_counts


if __name__ == "__main__":
    app = create_app("python -m benchmarks.shot_detection")
    app.default(measure_variants)
    app.command(measure_broadcasts, name="broadcasts")
    run_app(app)
