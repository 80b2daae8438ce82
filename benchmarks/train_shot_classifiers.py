"""Trains the shot detector's two classifiers on transitions that are spliced into continuous videos.

One classifies jump cuts, where frames are missing within a shot. The other classifies gradual transitions,
such as dissolves, between a pair of sampled frames (keyframes). A candidate is a frame span that the detector
passes to a classifier.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from benchmarks.shot_variants import (
    JUMP_RANGE_S,
    TRANSITION_KINDS,
    VARIANTS,
    Video,
    add_overlay,
    convert_frame_rate,
    feed_detector,
    iter_continuous_videos,
    render_transition,
)
from tiktok3k.cli import run_command
from tiktok3k.vision.shots.classifier import WEIGHTS_DIRECTORY, Classifier

_EXCERPT_S = 4
_RANDOM_VARIANT_COUNT = 5
_SEGMENT_RANGE_S = (0.2, 0.6)
"""The time between two spliced jump cuts."""
_TRANSITIONS_PER_VIDEO = 4
_MIN_ENCLOSED_FRACTION = 0.85
"""A keyframe pair is positive if it encloses this much of a transition, and negative if it encloses none."""
_HIDDEN_SIZE = 24
_ENSEMBLE_SIZE = 4
_WEIGHT_DECAY = 0.1


class Example(NamedTuple):
    """A labeled candidate."""

    classifier_name: str
    features: np.ndarray
    is_transition: bool


def main(video_directory: Path, labels: Path, out: Path = WEIGHTS_DIRECTORY, seed: int = 0) -> None:
    """Train on the continuous videos of the `dev` split.

    Args:
        video_directory: The videos.
        labels: A table in the format that `benchmarks.shot_detection` reads.
        out: The directory for jump_cut.npz and gradual.npz.
        seed: Selects the excerpts, the variants and the initial weights.
    """
    cv2.setNumThreads(1)
    random = np.random.default_rng(seed)
    videos = list(iter_continuous_videos(video_directory, labels, "dev"))
    examples = [example for video in videos for example in iter_examples(video, videos, random)]
    out.mkdir(parents=True, exist_ok=True)
    for name in ("jump_cut", "gradual"):
        _, features, targets = zip(*(row for row in examples if row.classifier_name == name), strict=True)
        classifier = train_classifier(np.array(features), np.array(targets), seed)
        np.savez(out / f"{name}.npz", **classifier._asdict())
        print(f"{name}: {sum(targets)} transitions among {len(targets)} candidates")


def iter_examples(video: Video, videos: Sequence[Video], random: Generator) -> Iterator[Example]:
    """Yield the candidates of variants of `video`, of jump cuts in them, and of transitions to `videos`."""
    yield from iter_cut_examples(video, [])
    for _ in range(_RANDOM_VARIANT_COUNT * (2 if video.is_dance else 1)):
        variant = augment_video(video.sample_excerpt(2 * _EXCERPT_S, random), random)
        if random.random() < 0.5:
            yield from iter_cut_examples(variant.sample_excerpt(_EXCERPT_S, random), [])
        else:
            yield from iter_cut_examples(*splice_jump_cuts(variant, random))
    for _ in range(_TRANSITIONS_PER_VIDEO):
        other = videos[random.integers(len(videos))]
        if other.name != video.name:
            yield from iter_transition_examples(video, other, random)


def augment_video(video: Video, random: Generator) -> Video:
    """Apply one of `VARIANTS` at random, often after a change of frame rate or framing."""
    if random.random() < 0.3:
        video = convert_frame_rate(video, random, min(video.fps, random.uniform(12, 20)))
    if random.random() < 0.25:
        video = VARIANTS[random.choice(["close-up", "handheld"])](video, random)
    if random.random() < 0.1:
        video = replace(video, frames=add_overlay(video.frames, random))
    return VARIANTS[random.choice(list(VARIANTS)[1:])](video, random)


def splice_jump_cuts(video: Video, random: Generator) -> tuple[Video, list[int]]:
    """Join short segments from random positions. Return the video and the frame index after each cut."""
    indices: list[int] = []
    cuts = []
    min_jump, max_jump = (jump_s * video.fps / video.speed for jump_s in JUMP_RANGE_S)
    for _ in range(round(2 * _EXCERPT_S / sum(_SEGMENT_RANGE_S))):
        length = round(random.uniform(*_SEGMENT_RANGE_S) * max(video.fps, 30) / video.speed)
        starts = np.arange(len(video.frames) - length)
        if indices:
            distances = np.abs(starts - indices[-1])
            starts = starts[(distances > min_jump) & (distances <= max_jump)]
        if len(starts):
            start = random.choice(starts)
            cuts.append(len(indices))
            indices += range(start, start + length)
    return (replace(video, frames=video.frames[indices]), cuts[1:]) if indices else (video, [])


def iter_cut_examples(video: Video, cuts: Sequence[int]) -> Iterator[Example]:
    """Yield the candidates of a video whose only transitions are `cuts`."""
    detector = feed_detector(video)
    for first, last, features in detector.jump_cut_detector.finalize_candidates():
        yield Example("jump_cut", features, any(first < cut <= last for cut in cuts))
    if not cuts:
        for candidate in detector.build_gradual_detector().iter_candidates():
            yield Example("gradual", candidate.features, False)


def iter_transition_examples(first: Video, second: Video, random: Generator) -> Iterator[Example]:
    """Yield the keyframe pairs of a random gradual transition between two videos."""
    first, second = (
        augment_video(video.sample_excerpt(_EXCERPT_S, random), random) if random.random() < 0.15 else video
        for video in (first, second)
    )
    kind, has_overlay = random.choice(TRANSITION_KINDS), random.random() < 0.5
    video, (start, end) = render_transition(first, second, kind, has_overlay, random)
    for first_index, last_index, features in feed_detector(video).build_gradual_detector().iter_candidates():
        enclosed_fraction = (min(last_index, end) - max(first_index, start)) / (end - start)
        if not 0 <= enclosed_fraction < _MIN_ENCLOSED_FRACTION:
            yield Example("gradual", features, enclosed_fraction > 0)


def train_classifier(features: np.ndarray, targets: np.ndarray, seed: int) -> Classifier:
    """Fit an ensemble to `features` [count, feature_count], and merge it with the scaler."""
    scaler = StandardScaler().fit(features)
    members = [
        MLPClassifier(
            _HIDDEN_SIZE,
            alpha=_WEIGHT_DECAY,
            batch_size=256,
            learning_rate_init=2e-3,
            tol=1e-3,
            random_state=seed * _ENSEMBLE_SIZE + index,
        ).fit(scaler.transform(features), targets)
        for index in range(_ENSEMBLE_SIZE)
    ]
    hidden_weight = np.hstack([member.coefs_[0] for member in members]) / scaler.scale_[:, None]
    weights = (
        hidden_weight,
        np.hstack([member.intercepts_[0] for member in members]) - scaler.mean_ @ hidden_weight,
        np.hstack([member.coefs_[1].ravel() for member in members]) / _ENSEMBLE_SIZE,
        np.mean([member.intercepts_[1] for member in members]),
    )
    return Classifier(*(np.asarray(weight, np.float32) for weight in weights))


if __name__ == "__main__":
    run_command("python -m benchmarks.train_shot_classifiers", main)
